//! NVRTC's functions, as any release has them. NVIDIA's own NVRTC does the compiling.

use std::ffi::{CStr, CString, c_char};

use crate::code::{Code, Result};
use crate::compiler::{self, Compiled, Source};
use crate::image;
use crate::machine::architectures;
use crate::world::Handle;

const INVALID_OPTION: Code = 5;
const NAME_EXPRESSION_NOT_VALID: Code = 10;

type Texts = *const *const c_char;

#[derive(Default)]
pub struct Program {
    source: Source,
    log: Vec<u8>,
    cubin: Vec<u8>,
    ptx: Vec<u8>,
    symbols: Vec<CString>,
}

unsafe fn owned(text: *const c_char) -> CString {
    CStr::from_ptr(text).to_owned()
}

unsafe fn all_owned(texts: Texts, count: i32) -> Vec<CString> {
    (0..count as usize).map(|index| owned(*texts.add(index))).collect()
}

impl Program {
    fn compile(&mut self, options: Vec<CString>, release: usize) -> Result {
        let mut fail = |(code, log): (Code, String)| {
            self.log = (log + "\0").into_bytes();
            code
        };
        let is_architecture = |it: &CString| {
            [&b"-arch"[..], b"--gpu-arch"].iter().any(|start| it.to_bytes().starts_with(start))
        };
        let (named, mut options): (Vec<_>, Vec<_>) = options.into_iter().partition(is_architecture);
        let named =
            named.last().and_then(|it| it.to_str().ok()?.split_once('=')?.1.split_once('_'));
        // The release that does the compiling may be one that lacks this option.
        if options.extract_if(.., |it| **it == *c"--no-cache").count() > 0 && release < 12_090 {
            return Err(fail((INVALID_OPTION, "nvrtc: error: unrecognized option".to_owned())));
        }
        let known = architectures(release);
        let number = named.map(|(_, number)| number.trim_end_matches(['a', 'f']).parse().ok());
        let architecture = number.unwrap_or(Some(known[0])).filter(|number| known.contains(number));
        let unknown = "nvrtc: error: invalid value for --gpu-architecture (-arch)";
        let architecture =
            architecture.ok_or_else(|| fail((INVALID_OPTION, unknown.to_owned())))?;
        // Every real release has these architectures.
        options
            .push(CString::new(format!("-arch=compute_{}", architecture.clamp(75, 90))).unwrap());
        let source = Source { options, ..self.source.clone() };
        let Compiled { ptx, symbols } = compiler::compile(&source).map_err(fail)?;
        (self.ptx, self.symbols) = (image::relabel(&ptx, architecture, release), symbols);
        // As with NVRTC, only a real architecture gives a cubin.
        if named.is_some_and(|(kind, _)| kind == "sm") {
            self.cubin = image::cubin(&self.ptx, architecture, release);
        }
        Ok(())
    }
}

macro_rules! outputs {
    ($($field:ident: $size:ident, $read:ident;)*) => {$(export! {
        fn $size(world, program: Handle, out: *mut usize) {
            *out = world.programs.get(program)?.$field.len();
        }

        fn $read(world, program: Handle, out: *mut u8) {
            let bytes = &world.programs.get(program)?.$field;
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
        let name = if name.is_null() { c"default_program".to_owned() } else { owned(name) };
        let headers = [headers, names].map(|texts| all_owned(texts, count));
        let source = Source { name, text: owned(source), headers, ..Source::default() };
        *out = world.programs.add(Program { source, log: vec![0], ..Program::default() });
    }

    fn nvrtcAddNameExpression(world, handle: Handle, name: *const c_char) {
        world.programs.get(handle)?.source.name_expressions.push(owned(name));
    }

    fn nvrtcGetLoweredName(world, handle: Handle, name: *const c_char, out: *mut *const c_char) {
        let program = world.programs.get(handle)?;
        let index = program.source.name_expressions.iter().position(|known| *known == owned(name));
        *out = program.symbols[index.ok_or(NAME_EXPRESSION_NOT_VALID)?].as_ptr();
    }

    fn nvrtcCompileProgram(world, handle: Handle, count: i32, options: Texts) {
        world.note_stall();
        let options = all_owned(options, count);
        let mut program = std::mem::take(world.programs.get(handle)?);
        let release = world.machine.toolkit();
        let compiled = world.compiling(|| program.compile(options, release));
        *world.programs.get(handle)? = program;
        compiled?;
    }

    fn nvrtcDestroyProgram(world, handle: *mut Handle) {
        world.programs.remove(handle.replace(0))?;
    }
}
