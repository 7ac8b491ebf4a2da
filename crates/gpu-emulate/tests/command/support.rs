//! Running a test again under the command, and calling the driver by its functions' names.

use std::ffi::CString;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, thread};

use gpu_emulate::Nvrtc;
use libloading::Library;

/// Every handle and every address of the driver fits this type.
pub type Handle = usize;

pub const NULL: Handle = 0;
const CASE: &str = "GPU_EMULATE_TEST_CASE";

/// The stand-in has the functions of all of NVIDIA's libraries under each library's name.
pub static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: loading the stand-in runs nothing.
    unsafe { Library::new("libcuda.so.1") }.unwrap()
});

/// Calls a function whose parameters have the types of these arguments, and returns its status.
macro_rules! status {
    ($name:ident($($argument:expr),*)) => {{
        type Status = u32;
        // SAFETY: each test passes the types that NVIDIA's header has.
        let function = unsafe {
            $crate::support::DRIVER.get::<extern "C" fn($(status!(@ $argument)),*) -> Status>(stringify!($name))
        };
        function.unwrap()($($argument),*)
    }};
    (@ $argument:expr) => { _ };
}

/// Calls a function, which must succeed.
macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {
        assert_eq!(status!($name($($argument),*)), 0, stringify!($name))
    };
}

/// Calls a function whose first parameter is its result, and returns that result.
macro_rules! made {
    ($name:ident($($argument:expr),*)) => {{
        let mut out: $crate::support::Handle = 0;
        cu!($name(&raw mut out $(, $argument)*));
        out
    }};
}

pub fn gpu_emulate() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-emulate"));
    command.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR")).env_remove("CUDA_VISIBLE_DEVICES");
    command.env_remove("GPU_EMULATE_ABORT").env_remove("GPU_EMULATE_REPORTS");
    command
}

/// In a test that runs under the command, returns the number that the test was started with.
pub fn case() -> Option<usize> {
    env::var(CASE).ok().map(|number| number.parse().unwrap())
}

/// Runs the calling test again under the command.
pub fn rerun(options: &[&str], case: usize) -> Output {
    let mut command = gpu_emulate();
    command.args(options).arg(env::current_exe().unwrap()).env(CASE, case.to_string());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]).output().unwrap()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Runs `test` under the command, with a current context, in a new process for each case. The process
/// must make one report that has all the parts of its case, or none if there are no parts.
pub fn each<C: Copy>(cases: &[(C, &[&str])], test: impl FnOnce(C)) {
    if let Some(index) = case() {
        cu!(cuInit(0));
        cu!(cuCtxSetCurrent(made!(cuDevicePrimaryCtxRetain(0))));
        return test(cases[index].0);
    }
    for (index, (_, parts)) in cases.iter().enumerate() {
        let Output { status, stdout, stderr } = rerun(&[], index);
        let (stdout, stderr) = (text(&stdout), text(&stderr));
        assert!(status.success() && stdout.contains("1 passed"), "case {index}: {stdout}{stderr}");
        let reports = stderr.matches("gpu-emulate: ").count();
        let is_expected =
            reports == parts.len().min(1) && parts.iter().all(|it| stderr.contains(it));
        assert!(is_expected, "case {index} should report {parts:?}:\n{stderr}");
    }
}

pub fn reports(parts: &[&str], test: impl FnOnce()) {
    each(&[((), parts)], |()| test());
}

pub fn reports_nothing(test: impl FnOnce()) {
    reports(&[], test);
}

/// Returns a file of the toolkit that NVIDIA's NVRTC is in, or says that the test was skipped.
pub fn toolkit_file(name: &str) -> Option<PathBuf> {
    let file = Nvrtc::find().map(|nvrtc| nvrtc.builtins.with_file_name(name));
    file.filter(|file| file.exists()).or_else(|| {
        assert!(env::var_os("GPU_FUTURES_NO_SKIPS").is_none(), "the test needs {name}");
        eprintln!("skipped {}: it needs {name}", thread::current().name().unwrap());
        None
    })
}

/// Returns PTX with the kernel `k(x, y)`, which runs `body` with its arguments in those registers.
pub fn ptx(body: &str) -> CString {
    let ptx = format!(
        ".version 8.0\n.target sm_80\n.address_size 64\n.global .u32 seven = 7;
        .entry k(.param .u64 px, .param .u64 py) {{
            .reg .u64 x, y, at; .reg .u32 v, t;
            ld.param.u64 x, [px]; ld.param.u64 y, [py]; mov.u32 t, %tid.x;
            {body} ret;
        }}"
    );
    CString::new(ptx).unwrap()
}

/// The body of a kernel that copies one word from `x` to `y`.
pub const COPY_WORD: &str = "ld.u32 v, [x]; st.u32 [y], v;";

pub fn function_of(module: Handle) -> Handle {
    made!(cuModuleGetFunction(module, c"k".as_ptr()))
}

pub fn kernel(body: &str) -> Handle {
    function_of(made!(cuModuleLoadData(ptx(body).as_ptr())))
}

/// Launches one block, and returns the status.
pub fn launch(function: Handle, threads: u32, stream: Handle, arguments: [usize; 2]) -> u32 {
    let each = [&raw const arguments[0], &raw const arguments[1]];
    status!(cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, stream, each.as_ptr(), NULL))
}

pub fn stream() -> Handle {
    const NON_BLOCKING: u32 = 1;
    made!(cuStreamCreate(NON_BLOCKING))
}

pub fn upload<T>(values: &[T]) -> usize {
    let address = made!(cuMemAlloc_v2(size_of_val(values)));
    cu!(cuMemcpyHtoD_v2(address, values.as_ptr(), size_of_val(values)));
    address
}

pub fn download<T: Clone + Default>(address: usize, len: usize) -> Vec<T> {
    let mut values = vec![T::default(); len];
    cu!(cuMemcpyDtoH_v2(values.as_mut_ptr(), address, len * size_of::<T>()));
    values
}

/// Checks that a kernel with the body [`COPY_WORD`] runs.
#[track_caller]
pub fn assert_copies(function: Handle) {
    let [x, y] = [upload(&[42u32]), upload(&[0u32])];
    assert_eq!(launch(function, 1, NULL, [x, y]), 0);
    assert_eq!(download::<u32>(y, 1), [42]);
}
