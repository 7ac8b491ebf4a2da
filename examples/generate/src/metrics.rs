//! `GET /metrics`, in Prometheus's format.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use gpu_futures::WorkStats;
use prometheus::{Counter, Gauge, Opts, Registry, TextEncoder};

use crate::engine::Engine;

pub async fn serve(State(engine): State<Arc<Engine>>) -> impl IntoResponse {
    let text = snapshot(&engine).expect("the names are valid and distinct");
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
}

fn snapshot(engine: &Engine) -> prometheus::Result<String> {
    let registry = Registry::new();
    let device = engine.stream.device();
    let add = |opts: Opts, value: f64| {
        if opts.name.ends_with("_total") {
            registry.register(Box::new(Counter::with_opts(opts).inspect(|it| it.inc_by(value))?))
        } else {
            registry.register(Box::new(Gauge::with_opts(opts).inspect(|it| it.set(value))?))
        }
    };
    let streams = device.stream_stats().into_iter().map(|(name, stats)| ("stream", name, stats));
    for (kind, owner, stats) in streams.chain([("device", device.to_string(), device.stats())]) {
        let WorkStats { submissions, in_flight, oldest, waits, spun, faults, .. } = stats;
        for (name, help, value) in [
            ("submissions_total", "Work that was queued.", submissions as f64),
            ("in_flight", "Work that has not ended.", in_flight as f64),
            ("oldest_seconds", "The age of the oldest.", oldest.unwrap_or_default().as_secs_f64()),
            ("waits_total", "Waits that found their work pending.", waits as f64),
            ("spun_seconds_total", "The time that waits have spun.", spun.as_secs_f64()),
            ("faults_total", "Faults.", faults as f64),
        ] {
            add(Opts::new(format!("gpu_{kind}_{name}"), help).const_label(kind, &owner), value)?;
        }
    }
    for (name, help, value) in [
        ("gpu_memory_bytes", "Device memory in use.", device.memory_stats().in_use),
        ("gpu_pinned_bytes", "Pinned memory in use.", device.pinned_stats().in_use),
        ("generate_pages", "Pages of the KV cache.", engine.total_pages),
        ("generate_free_pages", "Pages that no request has.", engine.free_pages()),
        ("generate_waiting_requests", "Requests in the queue.", engine.waiting()),
    ] {
        add(Opts::new(name, help), value as f64)?;
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
