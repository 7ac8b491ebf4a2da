//! OpenAI's `POST /v1/embeddings`, and `GET /health`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router, body::Bytes};
use base64::prelude::*;
use futures::FutureExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::embedder::Embedder;
use crate::model::{DIMENSIONS, NAME};

const MOST_TEXTS: usize = 64;
/// The model's own library ignores the tokens past this number.
const MOST_TOKENS: usize = 256;

type Failure = (StatusCode, Json<Value>);

pub fn routes(embedder: Arc<Embedder>, deadline: Duration) -> Router {
    let embeddings = async move |State(embedder), body| {
        let late = |_| fail(StatusCode::GATEWAY_TIMEOUT, format!("no answer in {deadline:?}"));
        tokio::time::timeout(deadline, embed(embedder, body)).await.map_err(late)?
    };
    let routes = Router::new().route("/v1/embeddings", post(embeddings));
    routes.route("/health", get(health)).with_state(embedder)
}

async fn health(State(embedder): State<Arc<Embedder>>) -> Result<(), Failure> {
    embedder.stream.device().lost().now_or_never().map(unavailable).map_or(Ok(()), Err)
}

#[derive(Deserialize)]
struct Request {
    input: Input,
    encoding_format: Option<Format>,
    dimensions: Option<usize>,
}

/// Token ids are refused, because clients make them with the vocabulary of OpenAI's models.
#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string or a list of strings, not token ids")]
enum Input {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Float,
    Base64,
}

async fn embed(embedder: Arc<Embedder>, body: Bytes) -> Result<Json<Value>, Failure> {
    let Json(request) = Json::<Request>::from_bytes(&body).map_err(invalid)?;
    let texts = match request.input {
        Input::One(text) => vec![text],
        Input::Several(texts) => texts,
    };
    if !(1..=MOST_TEXTS).contains(&texts.len()) || texts.iter().any(String::is_empty) {
        return Err(invalid(format!("`input` takes 1 to {MOST_TEXTS} texts, none of them empty")));
    }
    if request.dimensions.is_some_and(|dimensions| dimensions != DIMENSIONS) {
        return Err(invalid(format!("`dimensions` is supported only as {DIMENSIONS}")));
    }
    // Tokenizing a long text takes milliseconds, which is too long to block a worker.
    let shared = Arc::clone(&embedder);
    let job = tokio::task::spawn_blocking(move || shared.model.tokenizer.encode_batch(texts, true));
    let texts = job.await.map_err(unavailable)?.map_err(invalid)?;
    let longest = texts[0].len();
    if longest > MOST_TOKENS {
        return Err(invalid(format!(
            "a text has {longest} tokens, but the limit is {MOST_TOKENS}"
        )));
    }

    let vectors = embedder.embed(&texts).await.map_err(unavailable)?;
    let describe = |(index, vector): (usize, &[f32])| {
        let embedding = match request.encoding_format {
            Some(Format::Base64) => json!(BASE64_STANDARD.encode(bytemuck::cast_slice(vector))),
            Some(Format::Float) | None => json!(vector),
        };
        json!({ "object": "embedding", "index": index, "embedding": embedding })
    };
    let data: Value = vectors.chunks(DIMENSIONS).enumerate().map(describe).collect();
    let tokens: u32 = texts.iter().flat_map(|text| text.get_attention_mask()).sum();
    let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
    Ok(Json(json!({ "object": "list", "data": data, "model": NAME, "usage": usage })))
}

fn invalid(cause: impl ToString) -> Failure {
    fail(StatusCode::BAD_REQUEST, cause)
}

fn unavailable(cause: impl ToString) -> Failure {
    fail(StatusCode::SERVICE_UNAVAILABLE, cause)
}

fn fail(status: StatusCode, cause: impl ToString) -> Failure {
    let kind = if status.is_client_error() { "invalid_request_error" } else { "server_error" };
    (status, Json(json!({ "error": { "message": cause.to_string(), "type": kind } })))
}
