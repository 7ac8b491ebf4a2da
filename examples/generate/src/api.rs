//! `POST /v1/completions` and `GET /v1/models`, compatible with OpenAI's clients.

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures::stream::{self, StreamExt};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;

use crate::engine::{Engine, Finish, Generation, Options, Refusal};

const BODY_LIMIT: usize = 256 << 10;

pub async fn serve(listener: TcpListener, engine: Arc<Engine>) -> std::io::Result<()> {
    const ROUTES: &str = "only POST /v1/completions, GET /v1/models and GET /metrics are served";
    let only = |status| async move || Failure(status, ROUTES.into());
    let model =
        json!({ "id": engine.name, "object": "model", "created": now(), "owned_by": "generate" });
    let models = Json(json!({ "object": "list", "data": [model] }));
    let routes = Router::new()
        .route("/v1/completions", post(complete))
        .route("/v1/models", get(models))
        .route("/metrics", get(crate::metrics::serve))
        .fallback(only(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(only(StatusCode::METHOD_NOT_ALLOWED))
        .layer(DefaultBodyLimit::max(BODY_LIMIT));
    // Without `TCP_NODELAY`, each token would wait for the acknowledgement of the previous token.
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    axum::serve(listener, routes.with_state(engine)).await
}

/// Returns the seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[derive(Deserialize)]
struct Request {
    prompt: Prompt,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    seed: Option<i64>,
    stop: Option<Stop>,
    stream: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be one string, or one list of token ids")]
enum Prompt {
    Text(String),
    Texts([String; 1]),
    Tokens(Vec<u32>),
    TokenLists([Vec<u32>; 1]),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, or a list of strings")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

/// Rejects an unimplemented parameter unless it has its default value, because ignoring the
/// parameter would give a wrong answer.
fn check_defaults(others: &Map<String, Value>) -> Result<(), Refusal> {
    let defaults = json!({
        "best_of": 1, "echo": false, "frequency_penalty": 0, "logit_bias": {}, "logprobs": null,
        "n": 1, "presence_penalty": 0, "suffix": "",
    });
    for (name, given) in others.iter().filter(|(_, given)| !given.is_null()) {
        let is_same = |it: &&Value| *it == given || it.is_number() && it.as_f64() == given.as_f64();
        if let Some(only) = defaults.get(name).filter(|default| !is_same(default)) {
            return Err(Refusal::Invalid(format!("`{name}` is supported only as {only}")));
        }
    }
    Ok(())
}

/// Handles a completion request. If the client disconnects, this future or its response stream is
/// dropped. That drops the [`Generation`], which cancels the request.
async fn complete(
    State(engine): State<Arc<Engine>>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Failure> {
    let cut_off = |error: BytesRejection| {
        Failure(error.status(), format!("{}; the limit is {BODY_LIMIT} bytes", error.body_text()))
    };
    let Json(request) = Json::<Request>::from_bytes(&body.map_err(cut_off)?)
        .map_err(|error| Refusal::Invalid(error.body_text()))?;
    check_defaults(&request.others)?;
    let prompt = match request.prompt {
        Prompt::Text(text) | Prompt::Texts([text]) => engine.tokenize(text).await?,
        Prompt::Tokens(tokens) | Prompt::TokenLists([tokens]) => tokens,
    };
    let options = Options {
        max_tokens: request.max_tokens.unwrap_or(16),
        temperature: request.temperature.unwrap_or(1.0),
        top_p: request.top_p.unwrap_or(1.0),
        seed: request.seed.map_or_else(rand::random, i64::cast_unsigned),
        stop: match request.stop {
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Several(stops)) => stops,
            None => Vec::new(),
        },
    };
    let reply = Reply::new(&engine.name, engine.generate(prompt, options)?);
    if request.stream == Some(true) {
        let has_usage = request.others.get("stream_options").map(|it| &it["include_usage"]);
        return Ok(reply.stream(has_usage == Some(&Value::Bool(true))));
    }
    Ok(Json(reply.whole().await?).into_response())
}

struct Reply {
    /// The fields that every answer and every chunk has.
    common: Value,
    generation: Generation,
    tokens: usize,
}

impl Reply {
    fn new(model: &str, generation: Generation) -> Self {
        let id = format!("cmpl-{:032x}", rand::random::<u128>());
        let common =
            json!({ "id": id, "object": "text_completion", "created": now(), "model": model });
        Self { common, generation, tokens: 0 }
    }

    fn message(&self, choice: Option<(String, Option<Finish>)>, has_usage: bool) -> Value {
        let mut message = self.common.clone();
        let prompt = self.generation.prompt_tokens;
        let describe = |(text, finish)| json!({ "index": 0, "text": text, "logprobs": null, "finish_reason": finish });
        message["choices"] = choice.into_iter().map(describe).collect();
        message["usage"] = json!(has_usage.then(|| json!({
            "prompt_tokens": prompt,
            "completion_tokens": self.tokens,
            "total_tokens": prompt + self.tokens,
        })));
        message
    }

    async fn whole(mut self) -> Result<Value, Refusal> {
        let mut text = String::new();
        let mut finish = None;
        while let Some(piece) = self.generation.next().await? {
            (text, finish, self.tokens) = (text + &piece.text, piece.finish, self.tokens + 1);
        }
        Ok(self.message(Some((text, finish)), true))
    }

    fn stream(self, has_usage: bool) -> Response {
        let chunks = stream::unfold(Some(self), move |this| async move {
            let mut this = this?;
            match this.generation.next().await {
                Ok(Some(piece)) => {
                    this.tokens += 1;
                    Some((this.message(Some((piece.text, piece.finish)), false), Some(this)))
                }
                Ok(None) => has_usage.then(|| (this.message(None, true), None)),
                Err(refusal) => Some((Failure::from(refusal).body(), None)),
            }
        });
        let done = stream::iter([Ok(Event::default().data("[DONE]"))]);
        Sse::new(chunks.map(|chunk| Event::default().json_data(chunk)).chain(done)).into_response()
    }
}

struct Failure(StatusCode, String);

impl Failure {
    fn body(&self) -> Value {
        let kind = match self.0 {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.1, "type": kind, "param": null, "code": null } })
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::Invalid(_) => StatusCode::BAD_REQUEST,
            Refusal::Busy => StatusCode::TOO_MANY_REQUESTS,
            Refusal::Stopped => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, refusal.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(self.body())).into_response()
    }
}
