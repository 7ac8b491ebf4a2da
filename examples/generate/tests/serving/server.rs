//! A server on loopback, and a client of it.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, to_bytes};
use axum::http::{Method, Request, Response, StatusCode};
use futures::StreamExt;
use generate::checkpoint::Checkpoint;
use generate::engine::Engine;
use gpu_futures::Device;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tokio::net::TcpListener;

/// This timeout exists only to turn a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Server {
    pub engine: Arc<Engine>,
    client: Client<HttpConnector, Body>,
    url: String,
}

impl Server {
    pub async fn start(device: Device, checkpoint: Checkpoint, pages: usize) -> Self {
        let engine = Arc::new(Engine::start(device, checkpoint, pages).await.unwrap().0);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(generate::api::serve(listener, Arc::clone(&engine)));
        Self { engine, client: Client::builder(TokioExecutor::new()).build_http(), url }
    }

    async fn send(&self, method: Method, path: &str, body: impl ToString) -> Response<Body> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = request.body(body.to_string().into()).unwrap();
        self.client.request(request).await.unwrap().map(Body::new)
    }

    pub async fn ask(
        &self,
        method: Method,
        path: &str,
        body: impl ToString,
    ) -> (StatusCode, Value) {
        let (head, body) = self.send(method, path, body).await.into_parts();
        (head.status, serde_json::from_slice(&to_bytes(body, usize::MAX).await.unwrap()).unwrap())
    }

    pub async fn complete(&self, body: impl ToString) -> (StatusCode, Value) {
        self.ask(Method::POST, "/v1/completions", body).await
    }

    pub async fn stream(&self, mut body: Value) -> Chunks {
        body["stream"] = true.into();
        let response = self.send(Method::POST, "/v1/completions", body).await;
        assert_eq!(response.status(), StatusCode::OK);
        Chunks { body: response.into_body().into_data_stream(), unread: Vec::new() }
    }

    pub async fn metric(&self, name: &str) -> f64 {
        let response = self.send(Method::GET, "/metrics", "").await;
        let text = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        let mut lines = std::str::from_utf8(&text).unwrap().lines();
        let line = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        line.unwrap_or_else(|| panic!("there is no {name}")).parse().unwrap()
    }

    pub async fn until(&self, holds: impl Fn(&Engine) -> bool) {
        let wait = async {
            while !holds(&self.engine) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(PATIENCE, wait).await.unwrap();
    }

    /// Makes `count` requests from 16 clients, disconnects from every third request at varying
    /// stages, and checks that every page and all memory are freed.
    pub async fn churn(&self, count: usize) {
        let memory =
            async || (self.metric("gpu_memory_bytes").await, self.metric("gpu_pinned_bytes").await);
        let before = memory().await;
        let one = async |index: usize| {
            let prompt = Vec::from_iter(index % 100..=index % 100 + index % 5);
            let body = json!({ "prompt": prompt, "max_tokens": if index.is_multiple_of(3) { 80 } else { 2 } });
            match index % 9 {
                0 => drop(self.stream(body).await),
                3 => drop(self.stream(body).await.next().await),
                6 => {
                    drop(tokio::time::timeout(Duration::from_millis(2), self.complete(body)).await)
                }
                _ => assert_eq!(self.complete(body).await.0, StatusCode::OK),
            }
        };
        futures::stream::iter(0..count).for_each_concurrent(16, one).await;
        self.until(|engine| engine.waiting() == 0 && engine.free_pages() == engine.total_pages)
            .await;
        assert_eq!(memory().await, before);
    }
}

/// A streamed response. Dropping it disconnects the client.
pub struct Chunks {
    body: BodyDataStream,
    unread: Vec<u8>,
}

impl Chunks {
    /// Returns the next chunk, or `None` at `[DONE]`.
    pub async fn next(&mut self) -> Option<Value> {
        loop {
            if let Some(end) = self.unread.windows(2).position(|bytes| bytes == b"\n\n") {
                let event: Vec<_> = self.unread.drain(..end + 2).collect();
                let data = event.strip_prefix(b"data: ").unwrap().trim_ascii();
                return (data != b"[DONE]").then(|| serde_json::from_slice(data).unwrap());
            }
            self.unread.extend(self.body.next().await.expect("it ends with [DONE]").unwrap());
        }
    }
}
