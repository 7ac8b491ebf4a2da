//! What a profiler is told through NVTX.

use std::process::Command;

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, LaunchConfig, Stream, cuda};

use crate::stand_in::{self, Libraries};
use crate::support::*;

/// Builds the injection library. Returns false if NVTX's headers are missing.
fn build(library: &std::path::Path) -> bool {
    let mut folders = stand_in::real_folders().into_iter().map(|folder| folder.join("../include"));
    let Some(headers) = folders.find(|it| it.join("nvtx3").is_dir()) else { return false };
    let mut compile = Command::new("cc");
    compile.args([
        "-shared",
        "-fPIC",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver/profiler.c"),
    ]);
    assert!(compile.arg("-I").arg(headers).arg("-o").arg(library).status().unwrap().success());
    true
}

async fn profiled() {
    let add = kernel("add").await;
    let stream = Stream::builder(&gpu()).name("de\0code %s").build().unwrap();
    eprintln!("handle {:p}", cuda::raw_stream(&stream).unwrap());
    let _guard = stream.enter();
    let (input, mut out) = (Buffer::<i32>::zeros(1).unwrap(), Buffer::<i32>::zeros(1).unwrap());
    let gate = Gate::hold(&stream).unwrap();
    // SAFETY: both buffers have one element.
    let mut launched =
        unsafe { add.launch(LaunchConfig::for_len(1), (&input, &mut out, 2, 1u32)) }.unwrap();
    let mut cancelled = stream.completed();
    assert!(poll_once(&mut launched).is_pending() && poll_once(&mut cancelled).is_pending());
    drop(cancelled);
    gate.open();
    tokio::spawn(launched).await.unwrap().unwrap();
}

#[test]
fn streams_and_spans_reach_an_injection_library() {
    if stand_in::case().is_some() {
        return stand_in::block_on(profiled());
    }
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("profiler.so");
    if !build(&library) {
        return stand_in::skipped("it needs the headers in the wheel nvidia-nvtx");
    }
    let mut command = stand_in::this_test();
    command.env("NVTX_INJECTION64_PATH", library);
    let Some((status, output)) = stand_in::rerun_command(command, Libraries::All, 0) else {
        return;
    };
    assert!(status.success(), "{output}");

    let after = |prefix: &'static str| {
        output.lines().filter_map(move |line| Some(line.split_once(prefix)?.1))
    };
    let named = format!("{} cuda:0/de\\0code %s", after("handle ").next().unwrap());
    assert!(after("nvtx: stream ").any(|line| line == named), "{output}");
    let ranges = Vec::from_iter(after("nvtx: start ").map(|line| line.split_once(' ').unwrap()));
    for name in ["compile add", "load add on cuda:0", "wait for cuda:0/de\\0code %s"] {
        assert!(ranges.iter().any(|(_, found)| *found == name), "no {name} in {output}");
    }
    for (id, name) in ranges {
        assert_eq!(after("nvtx: end ").filter(|ended| *ended == id).count(), 1, "{name}");
    }
}
