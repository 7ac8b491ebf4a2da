//! NVRTC's functions. NVIDIA's own NVRTC does the compiling, but always to PTX, which also takes the
//! place of a cubin. A real driver can load such a "cubin" too, so a program may cache it.

pub mod real;

use std::ffi::{CStr, CString, c_char};

use real::{Compiled, Source};

use crate::code::{Code, Result, require};
use crate::export::array;
use crate::machine::{architectures, ptx_version};
use crate::module::CUBIN_MARK;
use crate::world::{Handle, World};

const INVALID_INPUT: Code = 3;
const INVALID_PROGRAM: Code = 4;
const INVALID_OPTION: Code = 5;
const NAME_EXPRESSION_NOT_VALID: Code = 10;
pub const INTERNAL_ERROR: Code = 11;

pub type Texts = *const *const c_char;

pub struct Failure {
    code: Code,
    log: String,
}

/// Each output ends with a NUL character, unless it is empty.
#[derive(Default)]
pub struct Program {
    source: Source,
    log: String,
    cubin: String,
    ptx: String,
    symbols: Vec<CString>,
}

pub unsafe fn owned(text: *const c_char) -> CString {
    CStr::from_ptr(text).to_owned()
}

pub unsafe fn all_owned(texts: Texts, count: i32) -> Result<Vec<CString>> {
    let count = usize::try_from(count).or(Err(INVALID_INPUT))?;
    Ok(array(texts, count).iter().map(|&text| owned(text)).collect())
}

/// Removes the options that name an architecture, and returns the last name, such as `sm_90a`.
fn take_architecture(options: &mut Vec<CString>) -> Option<String> {
    let mut named = None;
    let mut given = std::mem::take(options).into_iter();
    while let Some(option) = given.next() {
        let text = option.to_string_lossy().trim().to_owned();
        match ["-arch", "--gpu-architecture"].iter().find_map(|prefix| text.strip_prefix(prefix)) {
            Some("") => named = given.next().map(|value| value.to_string_lossy().trim().to_owned()),
            Some(value) => named = Some(value.trim_start_matches(['=', ' ']).to_owned()),
            None => options.push(option),
        }
    }
    named
}

/// Returns `ptx` as if another release had made it for another architecture.
fn relabel(ptx: &str, architecture: usize, release: usize) -> String {
    let version = ptx_version(release) as f32 / 10.0;
    let body = ptx.find(".address_size").map_or("", |at| &ptx[at..]);
    format!(".version {version:.1}\n.target sm_{architecture}\n{body}")
}

/// Compiles as `release` of NVRTC would, which a test has chosen in the place of the real one's.
fn compile_as(
    release: usize,
    mut source: Source,
    architecture: usize,
) -> std::result::Result<Compiled, Failure> {
    let refuse = |why| Err(Failure { code: INVALID_OPTION, log: format!("nvrtc: error: {why}") });
    // The release that does the compiling may be one that lacks this option.
    if source.options.extract_if(.., |it| **it == *c"--no-cache").count() > 0 && release < 12_090 {
        return refuse("unrecognized option");
    }
    if !architectures(release).contains(&architecture) {
        return refuse("invalid value for --gpu-architecture (-arch)");
    }
    // Every real release has these architectures.
    source.options.extend(CString::new(format!("-arch=compute_{}", architecture.clamp(75, 90))));
    let compiled = real::compile(&source)?;
    Ok(Compiled { ptx: relabel(&compiled.ptx, architecture, release), ..compiled })
}

impl Program {
    fn compile(&mut self, mut options: Vec<CString>, release: usize) -> Result {
        let named = take_architecture(&mut options);
        let number = named
            .as_ref()
            .map(|it| it.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0));
        let architecture = number.unwrap_or(architectures(release)[0]);
        // With this option a report names the line of the source. It conflicts with debugging.
        let implies_lines = [c"-G", c"--device-debug", c"-lineinfo", c"--generate-line-info"];
        if !options.iter().any(|option| implies_lines.contains(&option.as_c_str())) {
            options.push(c"-lineinfo".to_owned());
        }
        let mut source = Source { options, ..self.source.clone() };
        let compiled = if real::release().is_none_or(|real| real == release) {
            let virtual_name = named.as_ref().map(|name| name.replace("sm_", "compute_"));
            source
                .options
                .extend(virtual_name.and_then(|name| CString::new(format!("-arch={name}")).ok()));
            real::compile(&source)
        } else {
            compile_as(release, source, architecture)
        };
        let Compiled { ptx, log, symbols } = compiled.map_err(|Failure { code, log }| {
            self.log = log + "\0";
            code
        })?;
        (self.ptx, self.log, self.symbols) = (ptx + "\0", log + "\0", symbols);
        // As with NVRTC, only a real architecture gives a cubin.
        if named.is_some_and(|name| name.starts_with("sm_")) {
            self.cubin = format!("{CUBIN_MARK}{architecture} {release}\n{}", self.ptx);
        }
        Ok(())
    }
}

impl World {
    fn program(&mut self, handle: Handle) -> Result<&mut Program> {
        self.programs.get(handle).or(Err(INVALID_PROGRAM))
    }
}

macro_rules! outputs {
    ($($field:ident: $size:ident, $read:ident;)*) => {$(export! {
        fn $size(world, program: Handle, out: *mut usize) {
            *out = world.program(program)?.$field.len();
        }

        fn $read(world, program: Handle, out: *mut u8) {
            let bytes = &world.program(program)?.$field;
            out.copy_from(bytes.as_ptr(), bytes.len());
        }
    })*};
}

outputs! {
    log: nvrtcGetProgramLogSize, nvrtcGetProgramLog;
    cubin: nvrtcGetCUBINSize, nvrtcGetCUBIN;
    ptx: nvrtcGetPTXSize, nvrtcGetPTX;
}

export! {
    fn nvrtcVersion(world, major: *mut i32, minor: *mut i32) {
        let release = world.machine.toolkit() as i32;
        (*major, *minor) = (release / 1000, release % 1000 / 10);
    }

    fn nvrtcGetNumSupportedArchs(world, out: *mut i32) {
        *out = architectures(world.machine.toolkit()).len() as i32;
    }

    fn nvrtcGetSupportedArchs(world, out: *mut i32) {
        for (index, known) in architectures(world.machine.toolkit()).into_iter().enumerate() {
            *out.add(index) = known as i32;
        }
    }

    fn nvrtcCreateProgram(
        world,
        out: *mut Handle,
        source: *const c_char,
        name: *const c_char,
        count: i32,
        headers: Texts,
        names: Texts,
    ) {
        require(!source.is_null(), INVALID_INPUT)?;
        let name = if name.is_null() { c"default_program".to_owned() } else { owned(name) };
        let (headers, header_names) = (all_owned(headers, count)?, all_owned(names, count)?);
        let source = Source { name, text: owned(source), headers, header_names, ..Source::default() };
        *out = world.programs.add(Program { source, log: "\0".to_owned(), ..Program::default() });
    }

    fn nvrtcAddNameExpression(world, program: Handle, name: *const c_char) {
        world.program(program)?.source.name_expressions.push(owned(name));
    }

    fn nvrtcGetLoweredName(world, program: Handle, name: *const c_char, out: *mut *const c_char) {
        let program = world.program(program)?;
        let index = program.source.name_expressions.iter().position(|known| *known == owned(name));
        let symbol = index.and_then(|index| program.symbols.get(index));
        *out = symbol.ok_or(NAME_EXPRESSION_NOT_VALID)?.as_ptr();
    }

    // NVRTC calls the callback to ask whether it should give up. A compile that goes on is correct too.
    fn nvrtcSetFlowCallback(world, program: Handle, _callback: usize, _data: usize) {
        world.program(program)?;
    }

    fn nvrtcCompileProgram(world, handle: Handle, count: i32, options: Texts) {
        world.note_stall();
        let options = all_owned(options, count)?;
        let mut program = std::mem::take(world.program(handle)?);
        let release = world.machine.toolkit();
        let compiled = world.compiling(|| program.compile(options, release));
        *world.program(handle)? = program;
        compiled?;
    }

    fn nvrtcDestroyProgram(world, handle: *mut Handle) {
        world.programs.remove(handle.replace(0)).or(Err(INVALID_PROGRAM))?;
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvrtcGetErrorString(code: Code) -> *const c_char {
    let name = match code {
        0 => c"NVRTC_SUCCESS",
        1 => c"NVRTC_ERROR_OUT_OF_MEMORY",
        INVALID_INPUT => c"NVRTC_ERROR_INVALID_INPUT",
        INVALID_PROGRAM => c"NVRTC_ERROR_INVALID_PROGRAM",
        INVALID_OPTION => c"NVRTC_ERROR_INVALID_OPTION",
        6 => c"NVRTC_ERROR_COMPILATION",
        NAME_EXPRESSION_NOT_VALID => c"NVRTC_ERROR_NAME_EXPRESSION_NOT_VALID",
        INTERNAL_ERROR => c"NVRTC_ERROR_INTERNAL_ERROR",
        _ => c"NVRTC_ERROR unknown",
    };
    name.as_ptr()
}
