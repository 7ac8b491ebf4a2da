//! hipRTC, which compiles HIP C++ and needs no GPU.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use super::api::{self, Comgr, Hiprtc};
use super::search;
use crate::backend::nvidia::exit;
use crate::backend::nvidia::image::symbols::append_instance;
use crate::backend::nvidia::library::{Library, file_of};
use crate::backend::nvidia::search::entries;
use crate::backend::{Source, Target};
use crate::error::{Error, Result};

const TITLE: &str = "hipRTC";
const FILES: [&str; 3] = ["libhiprtc.so", "libhiprtc.so.7", "libhiprtc.so.6"];

pub(super) struct Compiler {
    hiprtc: Hiprtc,
    /// A name that is unique to this compiler, and is the same in every process.
    pub(super) identity: String,
    /// The architectures that this release knows.
    targets: Vec<Target>,
}

impl Compiler {
    /// Returns the compiler if it knows `target`. It would crash the process at any other.
    pub(super) fn for_target(target: Target) -> Result<&'static Self> {
        static LOADED: OnceLock<Compiler> = OnceLock::new();
        let compiler = match LOADED.get() {
            Some(compiler) => compiler,
            None => Self::load().map(|compiler| LOADED.get_or_init(|| compiler))?,
        };
        if compiler.targets.contains(&target) {
            return Ok(compiler);
        }
        let known = Vec::from_iter(compiler.targets.iter().map(Target::to_string)).join(", ");
        let reason = format!(
            "it does not know {target}; install a release that does. This one knows {known}"
        );
        Err(Error::LibraryMissing { library: TITLE, reason })
    }

    fn load() -> Result<Self> {
        let _delay = exit::delay()?;
        let hiprtc = Hiprtc::load(&search::open(TITLE, &FILES)?)?;
        // hipRTC cannot list its architectures, but comgr can, which does the compiling.
        let file = file_of(hiprtc.hiprtcCompileProgram as *const c_void).unwrap_or_default();
        let beside =
            file.parent().map(|folder| entries(folder, "libamd_comgr.so")).unwrap_or_default();
        let found = beside.iter().find_map(|path| Some((path, Library::open(TITLE, path)?)));
        let (comgr_file, comgr) = found.ok_or_else(|| Error::LibraryMissing {
            library: TITLE,
            reason: format!("there is no libamd_comgr.so beside {}", file.display()),
        })?;
        // Neither library reports its patch level, so the sizes of their files are used instead.
        let sizes = [&file, comgr_file].map(|file| file.metadata().map_or(0, |it| it.len()));
        Ok(Self {
            hiprtc,
            identity: format!("hipRTC, {sizes:?} bytes"),
            targets: targets(&Comgr::load(&comgr)?)?,
        })
    }

    /// Compiles `source`, whose options name the architecture and the include folders. This blocks the
    /// calling thread.
    pub(super) fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>> {
        let failure = |log| Error::Compile { kernel: kernel.to_owned(), log };
        let c_string = |text: &String| {
            CString::new(&**text).map_err(|_| failure("the source holds a NUL character".into()))
        };
        let text = c_string(&source.text)?;
        let options = source.options.iter().map(c_string).collect::<Result<Vec<_>>>()?;
        let names = source.headers.iter().map(|it| c_string(&it.0)).collect::<Result<Vec<_>>>()?;
        let headers =
            source.headers.iter().map(|it| c_string(&it.1)).collect::<Result<Vec<_>>>()?;
        // A name expression that starts with `&` works for both kernels and variables.
        let addresses = source.instances.iter().map(|name| c_string(&format!("&{name}")));
        let addresses = addresses.collect::<Result<Vec<_>>>()?;

        let _delay = exit::delay()?;
        let hiprtc = &self.hiprtc;
        let mut program = Program { hiprtc, handle: null_mut() };
        let (count, file) = (headers.len() as c_int, c"kernel.hip".as_ptr());
        let (headers, names) = (pointers(&headers), pointers(&names));
        // SAFETY: the count is that of both arrays, and hipRTC copies what they point to.
        check("hiprtcCreateProgram", unsafe {
            (hiprtc.hiprtcCreateProgram)(
                &mut program.handle,
                text.as_ptr(),
                file,
                count,
                headers.as_ptr(),
                names.as_ptr(),
            )
        })?;
        for address in &addresses {
            // SAFETY: the program is live, and hipRTC copies the text.
            check("hiprtcAddNameExpression", unsafe {
                (hiprtc.hiprtcAddNameExpression)(program.handle, address.as_ptr())
            })?;
        }
        let texts = pointers(&options);
        // SAFETY: the program is live, and the count is that of the array.
        let code = unsafe {
            (hiprtc.hiprtcCompileProgram)(program.handle, texts.len() as c_int, texts.as_ptr())
        };
        if code != 0 {
            let log = program.output(hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)?;
            let log = String::from_utf8_lossy(&log);
            return Err(failure(format!(
                "{} (hipRTC code {code})",
                log.trim_end_matches(['\0', '\n'])
            )));
        }
        let mut image = program.output(hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode)?;
        for (name, address) in source.instances.iter().zip(&addresses) {
            append_instance(&mut image, name, &program.symbol(address)?);
        }
        Ok(image)
    }
}

/// Lists the architectures. comgr's names have the form `amdgcn-amd-amdhsa--gfx90a`.
fn targets(comgr: &Comgr) -> Result<Vec<Target>> {
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    check("amd_comgr_get_isa_count", unsafe { (comgr.amd_comgr_get_isa_count)(&mut count) })?;
    let mut targets = Vec::new();
    for index in 0..count {
        let mut name = null();
        // SAFETY: the index is below the count, and the pointer is to a local.
        check("amd_comgr_get_isa_name", unsafe {
            (comgr.amd_comgr_get_isa_name)(index, &mut name)
        })?;
        // SAFETY: the name is a static C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        targets.extend(name.rsplit("--").next().and_then(|name| name.parse::<Target>().ok()));
    }
    Ok(targets)
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

fn check(call: &'static str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::Driver { call, code, message: "hipRTC refused the call".to_owned() }),
    }
}

struct Program<'a> {
    hiprtc: &'a Hiprtc,
    /// This is null until the program has been created.
    handle: api::Program,
}

impl Program<'_> {
    /// The symbol of an expression that was added before the compile.
    fn symbol(&self, expression: &CStr) -> Result<String> {
        let mut symbol = null();
        // SAFETY: the program is live, and the last pointer is to a local.
        check("hiprtcGetLoweredName", unsafe {
            (self.hiprtc.hiprtcGetLoweredName)(self.handle, expression.as_ptr(), &mut symbol)
        })?;
        // SAFETY: after a successful call, `symbol` is a C string that lives as long as the program.
        Ok(unsafe { CStr::from_ptr(symbol) }.to_string_lossy().into_owned())
    }

    fn output(
        &self,
        size_of: unsafe extern "C" fn(api::Program, *mut usize) -> u32,
        read: unsafe extern "C" fn(api::Program, *mut u8) -> u32,
    ) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live, and the pointer is to a local.
        check("hiprtcGetSize", unsafe { size_of(self.handle, &mut size) })?;
        // Some releases leave a log's final NUL character out of its size.
        let mut bytes = vec![0; size + 1];
        // SAFETY: the vector is at least as large as hipRTC asked.
        check("hiprtcGet", unsafe { read(self.handle, bytes.as_mut_ptr()) })?;
        bytes.truncate(size);
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: `self` owns the program.
            unsafe { (self.hiprtc.hiprtcDestroyProgram)(&mut self.handle) };
        }
    }
}
