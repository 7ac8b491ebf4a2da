//! The service with the real model, on a GPU or under gpu-emulate.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use base64::prelude::*;
use embed::embedder::Embedder;
use embed::model::Model;
use gpu_futures::testing::Gate;
use gpu_futures::{Kernel, LaunchConfig};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tokio::net::TcpListener;

const TEXTS: [&str; 3] =
    ["A cat sits on the mat.", "A kitten rests on a rug", "Zürich's rates rose"];

struct Server(String);

impl Server {
    async fn start(embedder: &Arc<Embedder>, deadline: Duration) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let routes = embed::api::routes(Arc::clone(embedder), deadline);
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(Self(url))
    }

    async fn ask(&self, method: &str, path: &str, body: String) -> Result<(StatusCode, Value)> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.0));
        let client = Client::builder(TokioExecutor::new()).build_http();
        let (head, body) = client.request(request.body(Body::from(body))?).await?.into_parts();
        let body = to_bytes(Body::new(body), usize::MAX).await?;
        Ok((head.status, serde_json::from_slice(&body).unwrap_or_default()))
    }

    async fn embed(&self, body: Value) -> Result<(StatusCode, Value)> {
        self.ask("POST", "/v1/embeddings", body.to_string()).await
    }

    async fn health(&self) -> Result<StatusCode> {
        Ok(self.ask("GET", "/health", String::new()).await?.0)
    }
}

/// The steps share one process, and the last of them loses its GPU.
#[tokio::test]
async fn the_service_answers_until_its_device_is_lost() -> Result<()> {
    let embedder = Arc::new(Embedder::new(0).await?);
    let server = Server::start(&embedder, Duration::from_secs(600)).await?;
    vectors_agree_with_the_cpu_s(&server).await?;
    bad_requests_get_their_cause(&server).await?;
    a_held_stream_blocks_no_thread_and_misses_the_deadline(&embedder, &server).await?;

    let ptx = ".version 7.0\n.target sm_52\n.address_size 64\n.entry fail() { trap; }";
    let device = embedder.stream.device();
    let kernel = Kernel::builder("fail").ptx(ptx).load(device).await?;
    launch(&kernel)?;
    device.lost().await;
    assert_eq!(server.health().await?, StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(server.embed(json!({ "input": "a" })).await?.0, StatusCode::SERVICE_UNAVAILABLE);
    Ok(())
}

fn launch(kernel: &Kernel) -> Result<()> {
    // SAFETY: the kernel uses no memory.
    unsafe { kernel.launch(LaunchConfig::for_len(1), ()) }?;
    Ok(())
}

async fn vectors_agree_with_the_cpu_s(server: &Server) -> Result<()> {
    let (status, answer) = server.embed(json!({ "input": TEXTS, "model": "any" })).await?;
    assert_eq!(status, StatusCode::OK, "{answer}");
    let cpu = Model::load(candle_core::Device::Cpu).await?;
    let (mut vectors, mut tokens, mut worst) = (Vec::new(), 0, 0.0f32);
    for (index, text) in TEXTS.into_iter().enumerate() {
        // Each reference is computed alone, so that a mistake in the padding would show.
        let text = cpu.tokenizer.encode(text, true).unwrap();
        tokens += text.len();
        let expected = cpu.forward(&[text])?.squeeze(0)?.to_vec1::<f32>()?;
        let found: Vec<f32> = serde_json::from_value(answer["data"][index]["embedding"].clone())?;
        assert_eq!((found.len(), &answer["data"][index]["index"]), (384, &json!(index)));
        for (found, expected) in found.iter().zip(expected) {
            assert!((found - expected).abs() < 1e-4, "{found} is not {expected}");
            worst = worst.max((found - expected).abs());
        }
        vectors.push(found);
    }
    println!("the greatest difference from candle's CPU vectors is {worst:e}");
    assert_eq!(answer["usage"]["prompt_tokens"], tokens);
    let cosine = |other: &[f32]| vectors[0].iter().zip(other).map(|(a, b)| a * b).sum::<f32>();
    assert!(cosine(&vectors[1]) > 0.5 && cosine(&vectors[2]) < 0.2);

    let (_, answer) =
        server.embed(json!({ "input": TEXTS[0], "encoding_format": "base64" })).await?;
    let bytes = BASE64_STANDARD.decode(answer["data"][0]["embedding"].as_str().unwrap())?;
    let decoded = Vec::from_iter(bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)));
    assert!((cosine(&decoded) - 1.0).abs() < 1e-4);
    Ok(())
}

async fn bad_requests_get_their_cause(server: &Server) -> Result<()> {
    for (body, cause) in [
        (json!({}), "missing field `input`"),
        (json!({ "input": "" }), "empty"),
        (json!({ "input": [] }), "1 to 64"),
        (json!({ "input": vec!["a"; 65] }), "1 to 64"),
        (json!({ "input": [[1, 2]] }), "not token ids"),
        (json!({ "input": ["a", "a ".repeat(255)] }), "257 tokens"),
        (json!({ "input": "a", "dimensions": 3 }), "only as 384"),
        (json!({ "input": "a", "encoding_format": "hex" }), "`float` or `base64`"),
    ] {
        let (status, answer) = server.embed(body).await?;
        let message = answer["error"]["message"].as_str().unwrap();
        assert!(
            status == StatusCode::BAD_REQUEST && message.contains(cause),
            "{status}: {message}"
        );
    }
    Ok(())
}

/// The runtime has one thread, so a call that blocked behind the gate would hang the test.
async fn a_held_stream_blocks_no_thread_and_misses_the_deadline(
    embedder: &Arc<Embedder>,
    patient: &Server,
) -> Result<()> {
    let request = || json!({ "input": TEXTS });
    let (_, expected) = patient.embed(request()).await?;
    let hasty = Server::start(embedder, Duration::from_millis(300)).await?;
    let gate = Gate::hold(&embedder.stream)?;
    for _ in 0..5 {
        assert_eq!(hasty.embed(request()).await?.0, StatusCode::GATEWAY_TIMEOUT);
        assert_eq!(hasty.health().await?, StatusCode::OK);
    }
    gate.open();
    assert_eq!(patient.embed(request()).await?.1, expected);
    Ok(())
}

#[test]
fn a_request_under_way_is_answered_after_sigterm() -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_embed"));
    let mut child = command.arg("127.0.0.1:0").stdout(Stdio::piped()).spawn()?;
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap()?;
    let address = line.split('/').nth(2).unwrap();

    let body = r#"{"input": "a"}"#;
    let mut socket = TcpStream::connect(address)?;
    let head = "POST /v1/embeddings HTTP/1.1\r\nHost: test\r\nExpect: 100-continue";
    write!(socket, "{head}\r\nContent-Length: {}\r\n\r\n", body.len())?;
    // The interim answer shows that the server has begun on the request.
    socket.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()])?;
    Command::new("sh").args(["-c", &format!("kill {}", child.id())]).status()?;
    while TcpStream::connect(address).is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
    socket.write_all(body.as_bytes())?;
    let answer = std::io::read_to_string(socket)?;
    assert!(answer.starts_with("HTTP/1.1 200") && answer.contains("embedding"), "{answer}");
    assert!(child.wait()?.success());
    Ok(())
}
