//! NVRTC, which compiles CUDA C and needs no GPU.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::{Once, OnceLock};

use super::code_page;
use super::includes::MAIN_FILE;
use super::toolkit::Toolkit;
use crate::backend::nvidia::image::symbols::append_instance;
use crate::backend::nvidia::library::{Library, Releases, Version, file_of, functions};
use crate::backend::nvidia::{driver, exit};
use crate::backend::{Source, Target};
use crate::error::{Error, Result};

type Handle = *mut c_void;
type Texts = *const *const c_char;
/// NVRTC calls this callback periodically during a compile, and cancels the compile if the callback
/// returns 1.
type FlowCallback = extern "C" fn(*mut c_void, *mut c_void) -> c_int;

/// The architectures of Tegra chips. Their cubins run on no other GPU, and these chips cannot run
/// the cubins of any other GPU.
const TEGRA: [u32; 7] = [53, 62, 72, 87, 88, 101, 110];

functions! {
    struct Nvrtc {
        fn nvrtcVersion(*mut c_int, *mut c_int);
        fn nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, Texts, Texts);
        fn nvrtcCompileProgram(Handle, c_int, Texts);
        fn nvrtcGetProgramLogSize(Handle, *mut usize);
        fn nvrtcGetProgramLog(Handle, *mut u8);
        fn nvrtcGetCUBINSize(Handle, *mut usize);
        fn nvrtcGetCUBIN(Handle, *mut u8);
        fn nvrtcGetPTXSize(Handle, *mut usize);
        fn nvrtcGetPTX(Handle, *mut u8);
        fn nvrtcDestroyProgram(*mut Handle);
        fn nvrtcAddNameExpression(Handle, *const c_char);
        fn nvrtcGetLoweredName(Handle, *const c_char, *mut *const c_char);
        fn nvrtcGetNumSupportedArchs(*mut c_int);
        fn nvrtcGetSupportedArchs(*mut u32);
    }
    optional {
        fn nvrtcSetFlowCallback(Handle, FlowCallback, *mut c_void);
    }
}

static NVRTC: Releases<Release> = Releases::new(
    "NVRTC",
    ["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "nvrtc64_130_0.dll", "nvrtc64_120_0.dll"],
    ["libnvrtc-builtins.so.", "nvrtc-builtins64_"],
    "install the CUDA toolkit or NVIDIA's wheel (nvidia-cuda-nvrtc, or nvidia-cuda-nvrtc-cu12), \
     or give the kernel PTX",
    Release::load,
);

struct Release {
    nvrtc: Nvrtc,
    version: Version,
    file: Option<PathBuf>,
    toolkit: OnceLock<Toolkit>,
    first_compile: Once,
    identity: String,
    /// The architectures that this release compiles for.
    architectures: Vec<u32>,
}

impl Release {
    fn load(library: &Library, opened_as: &Path) -> Result<(Version, Self)> {
        let nvrtc = Nvrtc::load(library)?;
        let mut version = Version::default();
        let mut count = 0;
        // SAFETY: both pointers are to a local.
        let code = unsafe { (nvrtc.nvrtcVersion)(&mut version.major, &mut version.minor) };
        check("nvrtcVersion", code)?;
        let file = file_of(nvrtc.nvrtcVersion as *const c_void)
            .or_else(|| opened_as.is_absolute().then(|| opened_as.to_owned()));
        // NVRTC does not report its patch level, so the library's file size is used instead.
        let size = file.iter().flat_map(std::fs::metadata).map(|it| it.len()).sum::<u64>();
        // SAFETY: the pointer is to a local.
        check("nvrtcGetNumSupportedArchs", unsafe {
            (nvrtc.nvrtcGetNumSupportedArchs)(&mut count)
        })?;
        let mut architectures = vec![0; count as usize];
        // SAFETY: the vector is as long as NVRTC asked.
        let code = unsafe { (nvrtc.nvrtcGetSupportedArchs)(architectures.as_mut_ptr()) };
        check("nvrtcGetSupportedArchs", code)?;
        let identity = format!("NVRTC {version}, {size} bytes");
        let toolkit = OnceLock::new();
        let first_compile = Once::new();
        Ok((
            version,
            Self { nvrtc, version, file, toolkit, first_compile, identity, architectures },
        ))
    }

    /// Returns the architecture to compile for: `gpu` if this release supports it, or else the
    /// newest earlier architecture that is not a Tegra.
    fn nearest(&self, gpu: u32) -> Option<u32> {
        let suits = |&it: &u32| it == gpu || (it < gpu && !TEGRA.contains(&it));
        self.architectures.iter().copied().filter(suits).max()
    }

    /// The options that keep NVRTC from changing the rest of the process.
    fn own_options(&self) -> impl Iterator<Item = &'static str> {
        // NVRTC's cache is turned off, because it is the driver's cache and NVRTC would start the
        // driver to use it.
        let has_cache = self.version >= Version { major: 12, minor: 9 };
        // NVRTC must not raise the stack limit, because the limit applies to the whole process and
        // concurrent compiles would leave it raised.
        ["--modify-stack-limit=false"].into_iter().chain(has_cache.then_some("--no-cache"))
    }

    /// The headers of this release. The first call searches the disk.
    fn toolkit(&self) -> &Toolkit {
        self.toolkit.get_or_init(|| Toolkit::find(self.version, self.file.as_deref()))
    }
}

/// A release of NVRTC, and the kind of code that it makes for one target.
#[derive(Clone, Copy)]
pub(crate) struct Compiler {
    release: &'static Release,
    goal: Goal,
    architecture: u32,
    makes_ptx: bool,
}

/// What the code must run on.
#[derive(Clone, Copy)]
struct Goal {
    gpu: u32,
    /// The driver that must accept the code, if that is known.
    driver: Option<Version>,
    needs_ptx: bool,
}

impl Goal {
    /// Returns the compilers whose code meets this goal. Compilers that make a cubin come first.
    fn compilers(self) -> impl Iterator<Item = Compiler> {
        let forms = [false, true].into_iter().filter(move |&is_ptx| is_ptx || !self.needs_ptx);
        forms.flat_map(move |makes_ptx| {
            NVRTC.iter().filter_map(move |(_, release)| self.compiler(release, makes_ptx))
        })
    }

    fn compiler(self, release: &'static Release, makes_ptx: bool) -> Option<Compiler> {
        let Self { gpu, driver, .. } = self;
        let architecture = release.nearest(gpu)?;
        let version = release.version;
        // A cubin runs on GPUs of the same major architecture, and loads in any driver of the same
        // or a later major release.
        let runs = architecture == gpu || (architecture / 10 == gpu / 10 && !TEGRA.contains(&gpu));
        let fits = if makes_ptx {
            driver.is_none_or(|driver| version <= driver)
        } else {
            runs && driver.is_none_or(|driver| version.major <= driver.major)
        };
        fits.then_some(Compiler { release, goal: self, architecture, makes_ptx })
    }
}

impl Compiler {
    /// Chooses the first release that makes a cubin which the GPU and the driver accept, or else
    /// the first release that makes PTX which they accept.
    pub(crate) fn new(target: Target) -> Result<Self> {
        let gpu = driver::architecture(target);
        let driver = driver::version();
        let first = |driver| Goal { gpu, driver, needs_ptx: false }.compilers().next();
        // Code for a GPU that is not open in this process may be meant for another machine, so it
        // need not suit this machine's driver.
        let elsewhere = || first(None).filter(|_| !driver::is_open(target));
        first(driver).or_else(elsewhere).ok_or_else(|| NVRTC.refusal(driver, target))
    }

    /// Chooses the first release that can make PTX for `target`, whether or not a driver would
    /// accept that PTX.
    pub(crate) fn for_ptx(target: Target) -> Result<Self> {
        let goal = Goal { gpu: driver::architecture(target), driver: None, needs_ptx: true };
        goal.compilers().next().ok_or_else(|| NVRTC.refusal(None, target))
    }

    /// The first release for the same target that has all of the toolkit's headers.
    pub(crate) fn with_all_headers(self) -> Option<Self> {
        self.goal.compilers().find(|compiler| compiler.toolkit().is_whole())
    }

    /// A name that is unique to this compiler, and is the same in every process.
    pub(crate) fn identity(&self) -> &str {
        &self.release.identity
    }

    /// The headers of this release. The first call searches the disk.
    pub(crate) fn toolkit(&self) -> &'static Toolkit {
        self.release.toolkit()
    }

    /// Compiles `source` to a cubin or PTX. The only include folders are those that the source's
    /// options name. This blocks the calling thread.
    pub(crate) fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>> {
        let failure = |log| Error::Compile { kernel: kernel.to_owned(), log };
        let has_nul = |_| failure("the source holds a NUL character".into());
        let c_string = |text: &str| CString::new(text).map_err(has_nul);
        let c_source = |text: &str| CString::new(code_page::encode_includes(text)).map_err(has_nul);
        // Add no architecture option if the user gave one, such as sm_90a.
        let is_choice =
            |option: &String| option.starts_with("-arch") || option.starts_with("--gpu-arch");
        let is_chosen = source.options.iter().any(is_choice);
        let kind = if self.makes_ptx { "compute" } else { "sm" };
        let architecture = format!("--gpu-architecture={kind}_{}", self.architecture);
        let options = source.options.iter().chain((!is_chosen).then_some(&architecture));
        let options =
            options.map(String::as_str).chain(self.release.own_options().map(|it| it as _));
        let names_folder =
            |option: &str| option.starts_with("-I") || option.starts_with("--include-path");
        let options =
            options.map(|it| if names_folder(it) { code_page::encode(it) } else { c_string(it) });
        let options = options.collect::<Result<Vec<_>>>()?;
        let names = source.headers.iter().map(|h| c_string(&h.0)).collect::<Result<Vec<_>>>()?;
        let headers = source.headers.iter().map(|h| c_source(&h.1)).collect::<Result<Vec<_>>>()?;

        let _delay = exit::delay()?;
        let nvrtc = &self.release.nvrtc;
        let program = Program::new(nvrtc, &c_source(&source.text)?, &headers, &names)?;
        // A name expression that starts with `&` works for both kernels and variables.
        let addresses = source.instances.iter().map(|name| c_string(&format!("&{name}")));
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        addresses.iter().try_for_each(|address| program.add_name(address))?;
        let count = options.len() as c_int;
        let texts = pointers(&options);
        // SAFETY: the program is live, and the count is that of the array.
        let code = unsafe { (nvrtc.nvrtcCompileProgram)(program.handle, count, texts.as_ptr()) };
        // NVRTC registers exit handlers during its first compile.
        self.release.first_compile.call_once(exit::run_first);
        if code != 0 {
            let log = program.output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?;
            let log = String::from_utf8_lossy(&log).replace(MAIN_FILE, "kernel.cu");
            return Err(failure(format!(
                "{} (NVRTC code {code})",
                log.trim_end_matches(['\0', '\n'])
            )));
        }
        let mut image = if self.makes_ptx {
            program.output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)?
        } else {
            program.output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)?
        };
        if image.is_empty() {
            return Err(failure("the options give no cubin; name a real architecture".to_owned()));
        }
        for (name, address) in source.instances.iter().zip(&addresses) {
            append_instance(&mut image, name, &program.symbol(address)?);
        }
        Ok(image)
    }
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

extern "C" fn give_up_at_exit(_: *mut c_void, _: *mut c_void) -> c_int {
    exit::has_begun().into()
}

struct Program {
    nvrtc: &'static Nvrtc,
    handle: Handle,
}

impl Program {
    fn new(
        nvrtc: &'static Nvrtc,
        text: &CString,
        headers: &[CString],
        names: &[CString],
    ) -> Result<Self> {
        let mut handle = null_mut();
        let count = headers.len() as c_int;
        let headers = pointers(headers);
        let names = pointers(names);
        let file = CString::new(MAIN_FILE).expect("the path has no NUL character");
        let text = text.as_ptr();
        let file = file.as_ptr();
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
        // SAFETY: the program is live. A release that lacks this function cannot cancel a compile
        // at exit, and finishes the compile instead.
        unsafe { (nvrtc.nvrtcSetFlowCallback)(handle, give_up_at_exit, null_mut()) };
        Ok(Self { nvrtc, handle })
    }

    fn add_name(&self, expression: &CStr) -> Result<()> {
        // SAFETY: the program is live, and NVRTC copies the text.
        let code = unsafe { (self.nvrtc.nvrtcAddNameExpression)(self.handle, expression.as_ptr()) };
        check("nvrtcAddNameExpression", code)
    }

    /// The symbol of an expression that was added before the compile.
    fn symbol(&self, expression: &CStr) -> Result<String> {
        let mut symbol = null();
        let lower = self.nvrtc.nvrtcGetLoweredName;
        // SAFETY: the program is live, and the last pointer is to a local.
        check("nvrtcGetLoweredName", unsafe {
            lower(self.handle, expression.as_ptr(), &mut symbol)
        })?;
        // SAFETY: after a successful call, `symbol` is a C string that lives as long as the
        // program.
        Ok(unsafe { CStr::from_ptr(symbol) }.to_string_lossy().into_owned())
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
        // SAFETY: `self` owns the program.
        unsafe { (self.nvrtc.nvrtcDestroyProgram)(&mut self.handle) };
    }
}
