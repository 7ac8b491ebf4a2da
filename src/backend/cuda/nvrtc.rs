//! NVRTC, which compiles CUDA C and needs no GPU.
//!
//! It is loaded here rather than through cudarc, which finds only the version that it was built for.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use super::library::{Library, functions};
use crate::backend::Target;
use crate::error::{Error, Result};

type Handle = *mut c_void;
type Texts = *const *const c_char;

functions! {
    struct Nvrtc {
        fn nvrtcVersion(*mut c_int, *mut c_int);
        fn nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, Texts, Texts);
        fn nvrtcCompileProgram(Handle, c_int, Texts);
        fn nvrtcGetProgramLogSize(Handle, *mut usize);
        fn nvrtcGetProgramLog(Handle, *mut u8);
        fn nvrtcGetCUBINSize(Handle, *mut usize);
        fn nvrtcGetCUBIN(Handle, *mut u8);
        fn nvrtcDestroyProgram(*mut Handle);
    }
}

fn nvrtc() -> Result<&'static Nvrtc> {
    static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(|| {
        let files = [
            "libnvrtc.so",
            "libnvrtc.so.13",
            "libnvrtc.so.12",
            "nvrtc64_130_0.dll",
            "nvrtc64_120_0.dll",
        ];
        let cure = "put the CUDA toolkit's libraries on the library path, or give the kernel PTX";
        Nvrtc::load(&Library::open("NVRTC", &files, cure)?)
    });
    NVRTC.as_ref().map_err(Clone::clone)
}

/// Tells this compiler from any other, and is the same in every process.
pub(crate) fn identity() -> Result<&'static str> {
    static IDENTITY: LazyLock<Result<String>> = LazyLock::new(|| {
        let (version, mut major, mut minor) = (nvrtc()?.nvrtcVersion, 0, 0);
        // SAFETY: both pointers are to locals.
        check("nvrtcVersion", unsafe { version(&mut major, &mut minor) })?;
        // NVRTC does not tell its patch level, so the size of its file stands in for that.
        let size = file_size(version as *const c_void).unwrap_or(0);
        Ok(format!("NVRTC {major}.{minor}, {size} bytes"))
    });
    IDENTITY.as_deref().map_err(Clone::clone)
}

/// The size of the library that `function` is in.
#[cfg(unix)]
fn file_size(function: *const c_void) -> Option<u64> {
    // SAFETY: it is all pointers, which may be null.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: the second pointer is to a local, and the first is only compared.
    if unsafe { libc::dladdr(function, &mut info) } == 0 || info.dli_fname.is_null() {
        return None;
    }
    // SAFETY: it is a C string that lives as long as the library, which is never unloaded.
    let path = unsafe { std::ffi::CStr::from_ptr(info.dli_fname) }.to_str().ok()?;
    std::fs::metadata(path).ok().map(|file| file.len())
}

#[cfg(not(unix))]
fn file_size(_: *const c_void) -> Option<u64> {
    None
}

/// CUDA C, with all that decides what it compiles to.
#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Source {
    pub(crate) text: String,
    /// Names and contents.
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) options: Vec<String>,
}

/// Compiles to a cubin, which even a driver older than the compiler can load. Blocks.
pub(crate) fn compile(kernel: &str, source: &Source, target: Target) -> Result<Vec<u8>> {
    let failure = |log| Error::Compile { kernel: kernel.to_owned(), log };
    let c_string = |text: &String| {
        CString::new(text.as_str()).map_err(|_| failure("the source holds a NUL character".into()))
    };
    let architecture = format!("--gpu-architecture={target}");
    // A user's own choice, such as sm_90a, must not be given twice.
    let chosen = |option: &String| option.starts_with("-arch") || option.starts_with("--gpu-arch");
    let architecture = (!source.options.iter().any(chosen)).then_some(&architecture);
    let options =
        source.options.iter().chain(architecture).map(c_string).collect::<Result<Vec<_>>>()?;
    let names = source.headers.iter().map(|h| c_string(&h.0)).collect::<Result<Vec<_>>>()?;
    let headers = source.headers.iter().map(|h| c_string(&h.1)).collect::<Result<Vec<_>>>()?;

    let program = Program::new(&c_string(&source.text)?, &headers, &names)?;
    let Program { nvrtc, handle } = program;
    // SAFETY: the program is live, and the count is that of the array.
    let code = unsafe {
        (nvrtc.nvrtcCompileProgram)(handle, options.len() as c_int, pointers(&options).as_ptr())
    };
    if code != 0 {
        let log = program.output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log);
        return Err(failure(format!("{} (NVRTC code {code})", log.trim_end_matches(['\0', '\n']))));
    }
    let cubin = program.output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)?;
    if cubin.is_empty() {
        return Err(failure("the options give no cubin; name a real architecture".to_owned()));
    }
    Ok(cubin)
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

fn check(call: &'static str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::Driver { call, code, message: "NVRTC refused the call".to_owned() }),
    }
}

struct Program {
    nvrtc: &'static Nvrtc,
    handle: Handle,
}

impl Program {
    fn new(text: &CString, headers: &[CString], names: &[CString]) -> Result<Self> {
        let (nvrtc, mut handle) = (nvrtc()?, null_mut());
        let (count, headers, names) = (headers.len() as c_int, pointers(headers), pointers(names));
        let (text, file) = (text.as_ptr(), c"kernel.cu".as_ptr());
        // SAFETY: the count is that of both arrays, and NVRTC copies what they point to.
        check("nvrtcCreateProgram", unsafe {
            (nvrtc.nvrtcCreateProgram)(
                &mut handle,
                text,
                file,
                count,
                headers.as_ptr(),
                names.as_ptr(),
            )
        })?;
        Ok(Self { nvrtc, handle })
    }

    fn output(
        &self,
        size_of: unsafe extern "C" fn(Handle, *mut usize) -> u32,
        read: unsafe extern "C" fn(Handle, *mut u8) -> u32,
    ) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live, and the pointer is to a local.
        check("nvrtcGetSize", unsafe { size_of(self.handle, &mut size) })?;
        let mut bytes = vec![0; size];
        if size > 0 {
            // SAFETY: the vector is as large as NVRTC asked.
            check("nvrtcGet", unsafe { read(self.handle, bytes.as_mut_ptr()) })?;
        }
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        unsafe { (self.nvrtc.nvrtcDestroyProgram)(&mut self.handle) };
    }
}
