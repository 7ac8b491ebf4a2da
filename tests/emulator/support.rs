//! What the emulator's tests share.

#[path = "../common/mod.rs"]
#[allow(dead_code, reason = "these tests wait only for futures")]
mod common;

pub use common::{skipped, test_name};
use gpu_futures::{Buffer, Device, Error, LaunchConfig, Module, Stream, StreamGuard};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::OnceCell;

pub fn emulator() -> Device {
    Device::open("emulator").unwrap()
}

/// Makes a new stream of `device` the current one, so that a fault stays within one test.
pub fn enter(device: &Device) -> StreamGuard {
    Stream::new(device).unwrap().enter()
}

/// A buffer of its own for each launch that may fault, since one that it should have written is bad.
pub fn zeros(len: usize) -> Buffer<i32> {
    Buffer::zeros(len).unwrap()
}

/// `blocks` blocks of `threads` threads.
pub fn shape(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig::new([blocks, 1, 1], [threads, 1, 1])
}

/// A module of PTX, with `body` after its header on lines 1 to 3.
pub fn ptx(body: &str) -> String {
    format!(".version 8.0\n.target sm_90\n.address_size 64\n{body}")
}

/// CUDA C that is compiled once for all the tests that use it.
pub struct Kernels {
    source: &'static str,
    module: OnceCell<Option<Module>>,
}

impl Kernels {
    pub const fn new(source: &'static str) -> Self {
        Self { source, module: OnceCell::const_new() }
    }

    /// Says that the test was skipped, unless NVRTC and the headers that the source needs are here.
    pub async fn load(&self) -> Option<&Module> {
        let load = || async {
            match Module::builder().cuda(self.source).load(&emulator()).await {
                Err(Error::LibraryMissing { .. }) => None,
                Err(Error::Compile { log, .. }) if log.contains("open source file") => None,
                loaded => Some(loaded.unwrap_or_else(|error| panic!("{error}"))),
            }
        };
        let module = self.module.get_or_init(load).await.as_ref();
        if module.is_none() {
            skipped("it needs NVIDIA's NVRTC and headers");
        }
        module
    }

    /// `kernel.cu:7`, for the one line that has `text`.
    #[track_caller]
    pub fn line_of(&self, text: &str) -> String {
        let mut found = (1..).zip(self.source.lines()).filter(|(_, line)| line.contains(text));
        let (Some((number, _)), None) = (found.next(), found.next()) else { panic!("{text:?}") };
        format!("kernel.cu:{number}")
    }
}

/// Launches a kernel of `module` on the current stream, and gives the outcome.
macro_rules! run {
    ($module:expr, $name:expr, $config:expr, $($arg:expr),* $(,)?) => {{
        let kernel = $module.kernel($name).unwrap_or_else(|error| panic!("{error}"));
        // SAFETY: the emulator checks all that a launch promises.
        unsafe { kernel.launch($config, ($($arg,)*)) }.unwrap().await
    }};
}
pub(crate) use run;

/// Asserts a fault whose message has all of `parts`, and clears it from the current stream.
#[track_caller]
pub fn assert_fault(outcome: gpu_futures::Result<()>, parts: &[&str]) {
    let Err(Error::Fault { message }) = outcome else { panic!("{outcome:?} is not a fault") };
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
    gpu_futures::current_stream().unwrap().clear_fault().unwrap();
}

/// Numbers from -2 to 2, which depend only on `len`.
pub fn random(len: usize) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(len as u64);
    (0..len).map(|_| rng.random_range(-2.0..2.0)).collect()
}

#[track_caller]
pub fn assert_near(found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "at {at}: {found} is not {expected}");
    }
}

/// Returns the product of a matrix and the transpose of another. Both have rows of `inner` elements.
pub fn times_transposed(a: &[f32], b: &[f32], inner: usize) -> Vec<f32> {
    let dot = |row: &[f32], other: &[f32]| row.iter().zip(other).map(|(a, b)| a * b).sum();
    a.chunks(inner).flat_map(|row| b.chunks(inner).map(move |other| dot(row, other))).collect()
}

/// Executes `code` once for each row of operands, and returns its results. None needs NVRTC.
///
/// The operands are `a`, `b` and `c`, and the result is `d`. Those are 32 bits wide. With `16` or
/// `64` after the letter, they have that width instead. `p` and `q` are predicates.
pub async fn evaluate(code: &str, rows: &[[u64; 3]]) -> Vec<u64> {
    let narrow =
        ["a", "b", "c"].map(|it| format!("cvt.u32.u64 {it}, {it}64; cvt.u16.u64 {it}16, {it}64;"));
    let text = ptx(&format!(
        ".entry evaluate(.param .u64 rows, .param .u64 results) {{
            .reg .b16 a16, b16, c16, d16; .reg .b32 a, b, c, d, i;
            .reg .b64 a64, b64, c64, d64, at, part; .reg .pred p, q;
            mov.u32 i, %ctaid.x; ld.param.u64 at, [rows]; mad.wide.u32 at, i, 24, at;
            ld.u64 a64, [at]; ld.u64 b64, [at+8]; ld.u64 c64, [at+16]; {}
            mov.b64 d64, 0; mov.b32 d, 0; mov.b16 d16, 0;
            {code};
            cvt.u64.u32 part, d; or.b64 d64, d64, part; cvt.u64.u16 part, d16; or.b64 d64, d64, part;
            ld.param.u64 at, [results]; mad.wide.u32 at, i, 8, at; st.u64 [at], d64;
        }}",
        narrow.concat(),
    ));
    let module = Module::builder().ptx(text).load(&emulator()).await.unwrap();
    let _guard = enter(&emulator());
    let operands = Buffer::from_slice(rows.as_flattened()).await.unwrap();
    let mut results = Buffer::<u64>::zeros(rows.len()).unwrap();
    run!(module, "evaluate", shape(rows.len() as u32, 1), &operands, &mut results).unwrap();
    results.to_vec().await.unwrap()
}
