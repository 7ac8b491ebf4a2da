//! The server, through HTTP. Each test has a CPU device of its own.

use axum::http::{Method, StatusCode};
use futures::future::join_all;
use generate::engine::{Options, QUEUE};
use gpu_futures::Device;
use gpu_futures::testing::{self, Gate};
use serde_json::{Value, json};

use crate::server::Server;
use crate::{TINY, random};

async fn server(cpu: usize, pages: usize) -> Server {
    let device = Device::open(&format!("cpu:{cpu}")).unwrap();
    let (checkpoint, _folder) = random::checkpoint(TINY).await;
    Server::start(device, checkpoint, pages).await
}

fn text(message: &Value) -> &str {
    message["choices"][0]["text"].as_str().unwrap()
}

#[tokio::test]
async fn a_request_gets_the_same_text_alone_in_a_batch_and_streamed() {
    let server = server(1, 20).await;
    let request = |index: usize| {
        let prompt = "Ünïcode ".repeat(1 + index % 8);
        let temperature = index % 2;
        json!({ "prompt": prompt, "max_tokens": 12, "temperature": temperature, "seed": index })
    };
    let together = join_all((0..20).map(|index| server.complete(request(index)))).await;
    assert_ne!(text(&together[1].1), text(&together[9].1), "the seeds differ");
    for (index, (_, expected)) in together.iter().enumerate() {
        let mut body = request(index);
        body["stream_options"] = json!({ "include_usage": true });
        let mut chunks = server.stream(body).await;
        let mut all = Vec::new();
        while let Some(chunk) = chunks.next().await {
            all.push(chunk);
        }
        let usage = all.pop().unwrap()["usage"].take();
        assert_eq!(String::from_iter(all.iter().map(text)), text(expected));
        assert_eq!(all[11]["choices"][0]["finish_reason"], "length");
        assert_eq!(
            (&usage, &usage["prompt_tokens"]),
            (&expected["usage"], &json!(10 + index % 8 * 10))
        );
    }
}

#[tokio::test]
async fn the_text_ends_before_a_stop_or_at_the_end_token() {
    let server = server(2, 8).await;
    let mut request = json!({ "prompt": ["a"], "max_tokens": 40, "seed": 1 });
    let whole = text(&server.complete(&request).await.1).to_owned();
    let stop: String = whole.chars().skip(10).take(5).collect();
    request["stop"] = json!(["never", stop]);
    let (_, stopped) = server.complete(&request).await;
    assert_eq!(text(&stopped), &whole[..whole.find(&stop).unwrap()]);
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop");

    let (mut checkpoint, _folder) = random::checkpoint(TINY).await;
    let first = whole.chars().find(char::is_ascii_punctuation).unwrap();
    checkpoint.config.eos_token_id = checkpoint.tokenizer.token_to_id(&first.to_string());
    let server = Server::start(server.engine.stream.device().clone(), checkpoint, 8).await;
    request["stop"].take();
    let (_, ended) = server.complete(&request).await;
    assert_eq!(text(&ended), &whole[..=whole.find(first).unwrap()]);
    assert_eq!(ended["choices"][0]["finish_reason"], "stop");
}

#[tokio::test]
async fn a_bad_request_gets_its_cause_and_disturbs_no_other() {
    let server = server(3, 8).await;
    let good =
        json!({ "prompt": "a", "max_tokens": 90, "temperature": 0, "top_p": 1.0, "n": null });
    let (_, expected) = server.complete(&good).await;
    let bad = [
        ("", "EOF"),
        ("{}", "missing field `prompt`"),
        (r#"{"prompt": ""}"#, "empty"),
        (r#"{"prompt": ["a", "b"]}"#, "one string"),
        (r#"{"prompt": [301]}"#, "token 301"),
        (r#"{"prompt": "ab", "max_tokens": 99}"#, "2 tokens of the prompt and 99 new ones"),
        (r#"{"prompt": "a", "max_tokens": 18446744073709551615}"#, "more than 100"),
        (r#"{"prompt": "a", "max_tokens": 0}"#, "at least 1"),
        (r#"{"prompt": "a", "max_tokens": "5"}"#, "max_tokens"),
        (r#"{"prompt": "a", "temperature": -1}"#, "temperature"),
        (r#"{"prompt": "a", "stop": ""}"#, "`stop`"),
        (r#"{"prompt": "a", "top_p": 1.5}"#, "`top_p` is 1.5"),
        (r#"{"prompt": "a", "n": 2}"#, "`n`"),
        (r#"{"prompt": [[1], [2]]}"#, "one list"),
        (&" ".repeat((256 << 10) + 1), "the limit is"),
    ];
    let refusals = join_all(bad.iter().map(|(body, _)| server.complete(body)));
    let ((_, beside), refusals) = tokio::join!(server.complete(&good), refusals);
    assert_eq!(text(&beside), text(&expected));
    for ((status, answer), (_, cause)) in refusals.into_iter().zip(bad) {
        let message = answer["error"]["message"].as_str().unwrap();
        assert!(status.is_client_error() && message.contains(cause), "{status}: {message}");
    }
}

#[tokio::test]
async fn a_full_queue_refuses_and_a_hang_up_frees_its_pages() {
    let server = server(4, 7).await;
    let request = json!({ "prompt": "a", "max_tokens": 99 });
    let gate = Gate::hold(&server.engine.stream);
    let steps =
        async || server.metric(r#"gpu_stream_submissions_total{stream="cpu:4/decode"}"#).await;
    let before = steps().await;
    let mut clients = vec![server.stream(request.clone()).await];
    server.until(|engine| engine.free_pages() == 0).await;
    for _ in 0..QUEUE {
        clients.push(server.stream(request.clone()).await);
    }
    assert_eq!(server.complete(&request).await.0, StatusCode::TOO_MANY_REQUESTS);
    assert_eq!(server.metric("generate_waiting_requests").await, QUEUE as f64);

    drop((clients, gate.unwrap()));
    server.until(|engine| engine.waiting() == 0 && engine.free_pages() == 7).await;
    assert!(steps().await - before < 99.0 * QUEUE as f64 / 2.0, "the work went on");
    assert_eq!(server.complete(&request).await.0, StatusCode::OK);
}

#[tokio::test]
async fn a_hang_up_leaves_the_queue_from_behind_a_request_that_waits_for_pages() {
    let server = server(7, 7).await;
    let engine = &server.engine;
    let stream = &server.engine.stream;
    let options =
        || Options { max_tokens: 99, temperature: 0.0, top_p: 1.0, seed: 0, stop: Vec::new() };
    let request = || engine.generate(vec![1], options()).unwrap();
    let first_step = Gate::hold(stream).unwrap();
    let before = stream.stats().submissions;
    let _running = request();
    server.until(|_| stream.stats().submissions > before).await;
    let _second_step = Gate::hold(stream).unwrap();
    let _waiting = request();
    (1..QUEUE).for_each(|_| drop(request()));

    drop(first_step);
    server.until(|engine| engine.waiting() == 1).await;
    assert_eq!(engine.free_pages(), 0);
}

#[tokio::test]
async fn the_requests_of_evaluation_harnesses_are_understood() {
    let server = server(0, 2).await;
    let (_, models) = server.ask(Method::GET, "/v1/models", "").await;
    assert_eq!(models["data"][0]["id"], server.engine.name);
    let (_, greedy) = server.complete(json!({ "prompt": [1, 2, 3], "temperature": 0 })).await;
    let sampled = async |top_p| {
        server.complete(json!({ "prompt": [[1, 2, 3]], "seed": 1, "top_p": top_p })).await.1
    };
    assert_eq!(text(&sampled(0.0).await), text(&greedy));
    assert_ne!(text(&sampled(0.9).await), text(&greedy));
}

#[tokio::test]
async fn another_route_is_told_the_ones_that_exist() {
    let server = server(0, 1).await;
    for (method, path, expected) in [
        (Method::POST, "/v1/chat/completions", StatusCode::NOT_FOUND),
        (Method::GET, "/v1/completions", StatusCode::METHOD_NOT_ALLOWED),
    ] {
        let (status, answer) = server.ask(method, path, "").await;
        assert_eq!(status, expected);
        assert!(answer["error"]["message"].as_str().unwrap().contains("POST /v1/completions"));
    }
}

#[tokio::test]
async fn a_fault_ends_every_request_with_an_error() {
    let server = server(6, 7).await;
    testing::fault(&server.engine.stream).unwrap();
    let last = server.stream(json!({ "prompt": "a" })).await.next().await.unwrap();
    assert_eq!(last["error"]["type"], "server_error");
    assert_eq!(server.complete(json!({ "prompt": "a" })).await.0, StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(server.metric(r#"gpu_device_faults_total{device="cpu:6"}"#).await, 1.0);
}

#[tokio::test]
async fn a_thousand_requests_of_which_a_third_hang_up_leave_nothing_behind() {
    let server = server(5, 40).await;
    server.churn(1000).await;
    assert_eq!(server.metric("generate_free_pages").await, 40.0);
    assert_eq!(server.metric(r#"gpu_device_faults_total{device="cpu:5"}"#).await, 0.0);
}
