//! hipRTC's functions. AMD's own hipRTC makes each code object, so a program gets real errors and real metadata.
//! That code cannot run here, so NVRTC compiles the same source too, and its PTX is appended.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CStr, CString, c_char};
use std::sync::{LazyLock, Mutex};

use libloading::Library;

use crate::code::*;
use crate::export::array;
use crate::module::cubin::{HEADER, MAGIC, end_of_tables};
use crate::nvrtc::real::{self, Source};
use crate::nvrtc::{INTERNAL_ERROR, Texts, all_owned, owned};
use crate::report::report_once;
use crate::world::Handle;

/// This comes between a code object and its PTX.
const PTX_MARK: &[u8] = b"// gpu-emulate\n";
const ARCHITECTURES: [&CStr; 3] =
    [c"amdgcn-amd-amdhsa--gfx90a", c"amdgcn-amd-amdhsa--gfx942", c"amdgcn-amd-amdhsa--gfx1100"];

static HIPRTC: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new(env::var_os("GPU_EMULATE_HIPRTC")?) }.ok());

#[derive(Default)]
struct Program {
    source: Source,
    /// What follows the code object.
    suffix: Vec<u8>,
}

/// The programs, by the handles that AMD's hipRTC has given them.
static PROGRAMS: Mutex<BTreeMap<Handle, Program>> = Mutex::new(BTreeMap::new());

fn with_program<R>(handle: Handle, f: impl FnOnce(&mut Program) -> R) -> R {
    f(PROGRAMS.lock().unwrap().entry(handle).or_default())
}

/// Exports functions that call AMD's function of the same name, and then their own body if that succeeded.
macro_rules! wrap {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($arg: $type),*) -> Code {
            let real = HIPRTC.as_ref().and_then(|it| it.get::<unsafe extern "C" fn($($type),*) -> Code>(stringify!($name)).ok());
            let Some(real) = real else {
                report_once("compiling for HIP needs AMD's hipRTC. Install ROCm, or set ROCM_PATH".to_owned());
                return INTERNAL_ERROR;
            };
            let code = real($($arg),*);
            if code == 0 $body
            code
        }
    )*};
}

wrap! {
    fn hiprtcCreateProgram(out: *mut Handle, text: *const c_char, name: *const c_char, count: i32, headers: Texts, names: Texts) {
        let [headers, header_names] = [headers, names].map(|it| all_owned(it, count).unwrap_or_default());
        let name = if name.is_null() { c"default_program".to_owned() } else { owned(name) };
        let source = Source { name, text: owned(text), headers, header_names, ..Source::default() };
        with_program(*out, |program| *program = Program { source, suffix: Vec::new() });
    }

    fn hiprtcAddNameExpression(program: Handle, name: *const c_char) {
        with_program(program, |program| program.source.name_expressions.push(owned(name)));
    }

    fn hiprtcCompileProgram(program: Handle, count: i32, options: Texts) {
        let mut source = with_program(program, |program| std::mem::take(&mut program.source));
        let given = all_owned(options, count).unwrap_or_default().into_iter().filter_map(for_nvrtc);
        source.options = given.chain([c"-arch=compute_90", c"-lineinfo"].map(CStr::to_owned)).collect();
        // Code that only AMD's compiler takes gets no PTX, and is reported if it is loaded.
        let ptx = real::compile(&source).map(|it| [PTX_MARK, it.ptx.as_bytes()].concat()).unwrap_or_default();
        with_program(program, |program| program.suffix = [&ptx[..], b"\0"].concat());
    }

    fn hiprtcGetCodeSize(program: Handle, out: *mut usize) {
        *out += with_program(program, |program| program.suffix.len());
    }

    fn hiprtcGetCode(program: Handle, out: *mut u8) {
        let end = out.add(end_of_tables(array(out, HEADER)).expect("a code object has a header"));
        with_program(program, |program| end.copy_from(program.suffix.as_ptr(), program.suffix.len()));
    }

    fn hiprtcGetLoweredName(program: Handle, name: *const c_char, out: *mut *const c_char) {}
    fn hiprtcGetProgramLogSize(program: Handle, out: *mut usize) {}
    fn hiprtcGetProgramLog(program: Handle, out: *mut u8) {}
    fn hiprtcDestroyProgram(program: *mut Handle) {}
}

/// Returns the option of NVRTC that has the same effect on a kernel's results, if there is one.
fn for_nvrtc(option: CString) -> Option<CString> {
    match option.to_bytes() {
        b"-ffp-contract=off" => Some(c"--fmad=false".to_owned()),
        b"-ffast-math" => Some(c"--use_fast_math".to_owned()),
        [b'-', b'D' | b'U' | b'I', ..] => Some(option),
        _ => None,
    }
}

/// Returns the PTX that follows a code object.
pub unsafe fn ptx_of(image: *const u8) -> Result<*const u8> {
    let starts_with =
        |at: *const u8, text: &[u8]| text.iter().zip(0..).all(|(&byte, i)| *at.add(i) == byte);
    require(!image.is_null() && starts_with(image, MAGIC), INVALID_IMAGE)?;
    let end = image.add(end_of_tables(array(image, HEADER)).ok_or(INVALID_IMAGE)?);
    if starts_with(end, PTX_MARK) {
        return Ok(end);
    }
    report_once("a code object runs only if it was compiled under gpu-emulate, from source that NVRTC takes too".to_owned());
    Err(NO_BINARY_FOR_GPU)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn amd_comgr_get_isa_count(out: *mut usize) -> Code {
    *out = ARCHITECTURES.len();
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn amd_comgr_get_isa_name(index: usize, out: *mut *const c_char) -> Code {
    ARCHITECTURES.get(index).map_or(INVALID_VALUE, |name| {
        *out = name.as_ptr();
        0
    })
}
