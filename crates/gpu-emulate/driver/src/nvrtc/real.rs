//! Compiling CUDA C to PTX, with NVIDIA's own NVRTC.

use std::ffi::{CStr, CString, c_char, c_void};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::{env, fs};

use libloading::Library;

use super::{Failure, INTERNAL_ERROR};
use crate::code::Code;
use crate::export::text;
use crate::report::report_once;
use crate::world::this_thread;

#[derive(Clone, Default, Hash)]
pub struct Source {
    pub name: CString,
    pub text: CString,
    pub headers: Vec<CString>,
    pub header_names: Vec<CString>,
    pub options: Vec<CString>,
    pub name_expressions: Vec<CString>,
}

#[derive(Default)]
pub struct Compiled {
    pub ptx: String,
    pub log: String,
    /// The symbol of each name expression.
    pub symbols: Vec<CString>,
}

/// The library `libnvrtc-builtins.so.MAJOR.MINOR`, which the command has found. NVRTC is beside it.
static BUILTINS: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| env::var_os("GPU_EMULATE_NVRTC").map(PathBuf::from));

/// Returns the release of NVIDIA's NVRTC, if there is one.
pub fn release() -> Option<usize> {
    let name = BUILTINS.as_ref()?.file_name()?.to_str()?;
    let mut numbers = name.split('.').filter_map(|part| part.parse::<usize>().ok());
    Some(numbers.next()? * 1000 + numbers.next()? * 10)
}

/// The built-ins and NVRTC. NVRTC opens its built-ins by name, and finds them once they are loaded.
static LIBRARIES: LazyLock<Result<[Library; 2], String>> = LazyLock::new(|| {
    let (builtins, release) = BUILTINS.as_ref().zip(release()).ok_or(
        "compiling CUDA C needs NVIDIA's NVRTC. Run `pip install nvidia-cuda-nvrtc`, or set CUDA_HOME",
    )?;
    let nvrtc = builtins.with_file_name(format!("libnvrtc.so.{}", release / 1000));
    let load = |path: &PathBuf| {
        unsafe { Library::new(path) }
            .map_err(|error| format!("cannot load {}: {error:?}", path.display()))
    };
    Ok([load(builtins)?, load(&nvrtc)?])
});

/// Calls a function of NVIDIA's NVRTC, whose parameters have the types of these arguments.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr),*)) => {{
        let function = $library.get::<unsafe extern "C" fn($(call!(@ $argument)),*) -> Code>(stringify!($name));
        function.expect("every NVRTC has this function")($($argument),*)
    }};
    (@ $argument:expr) => { _ };
}

/// Compiles through the cache that `GPU_EMULATE_PTX_CACHE` names. That cache does not notice a change
/// of an included file. It is for this project's tests, each of which is a process.
pub fn compile(source: &Source) -> Result<Compiled, Failure> {
    let has_includes = source.options.iter().any(|it| it.to_bytes().starts_with(b"--include-path"));
    let is_plain = source.name_expressions.is_empty() && !has_includes;
    let Some(folder) = env::var_os("GPU_EMULATE_PTX_CACHE").filter(|_| is_plain) else {
        return unsafe { compile_afresh(source) };
    };
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((source, &*BUILTINS));
    let file = PathBuf::from(folder).join(format!("{hash:016x}.ptx"));
    if let Ok(ptx) = fs::read_to_string(&file) {
        return Ok(Compiled { ptx, ..Compiled::default() });
    }
    let compiled = unsafe { compile_afresh(source) }?;
    // Renaming keeps other processes from seeing half of the file. A failure only costs a compile.
    let partial = file.with_extension(format!("{}-{}", std::process::id(), this_thread()));
    let _ = fs::write(&partial, &compiled.ptx).and_then(|()| fs::rename(partial, file));
    Ok(compiled)
}

unsafe fn compile_afresh(source: &Source) -> Result<Compiled, Failure> {
    let [_, nvrtc] = LIBRARIES.as_ref().map_err(|why| {
        report_once(why.clone());
        Failure { code: INTERNAL_ERROR, log: why.clone() }
    })?;
    let pointers = |all: &[CString]| Vec::from_iter(all.iter().map(|it| it.as_ptr()));
    let [headers, names, options] =
        [&source.headers, &source.header_names, &source.options].map(|it| pointers(it));
    let (mut program, count) = (null_mut::<c_void>(), headers.len() as i32);
    let (code, name) = (source.text.as_ptr(), source.name.as_ptr());
    call!(nvrtc.nvrtcCreateProgram(
        &raw mut program,
        code,
        name,
        count,
        headers.as_ptr(),
        names.as_ptr()
    ));
    for expression in &source.name_expressions {
        call!(nvrtc.nvrtcAddNameExpression(program, expression.as_ptr()));
    }
    let code = call!(nvrtc.nvrtcCompileProgram(program, options.len() as i32, options.as_ptr()));

    let mut size = 0usize;
    call!(nvrtc.nvrtcGetProgramLogSize(program, &raw mut size));
    let mut log = vec![0; size + 1];
    call!(nvrtc.nvrtcGetProgramLog(program, log.as_mut_ptr()));
    let log = text(log.as_ptr());

    let symbol = |expression: &CString| {
        let mut symbol = null::<c_char>();
        call!(nvrtc.nvrtcGetLoweredName(program, expression.as_ptr(), &raw mut symbol));
        symbol.as_ref().map_or_else(CString::default, |symbol| CStr::from_ptr(symbol).to_owned())
    };
    let result = if code == 0 {
        call!(nvrtc.nvrtcGetPTXSize(program, &raw mut size));
        let mut ptx = vec![0; size + 1];
        call!(nvrtc.nvrtcGetPTX(program, ptx.as_mut_ptr()));
        let symbols = source.name_expressions.iter().map(symbol).collect();
        Ok(Compiled { ptx: text(ptx.as_ptr()), log, symbols })
    } else {
        Err(Failure { code, log })
    };
    call!(nvrtc.nvrtcDestroyProgram(&raw mut program));
    result
}
