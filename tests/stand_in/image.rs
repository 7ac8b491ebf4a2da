//! Finding the kernels in an image. Only those that were compiled for the host can run.

use std::ffi::{CString, c_char, c_void};
use std::path::Path;
use std::slice::from_raw_parts;

use crate::code::{Code, INVALID_IMAGE, INVALID_PTX, UNSUPPORTED_PTX_VERSION};
use crate::compiler::{self, Source};
use crate::control::text;

/// Starts one of our cubins. The length of a shared object follows, and then its bytes.
const MAGIC: &[u8] = b"\x7fHOSTBIN";
/// Starts our PTX, which only names a shared object.
const OBJECT: &str = "// Stand-in object: ";

/// A code and a log.
type Result<T> = std::result::Result<T, (Code, String)>;
/// Says whether the kernel ended without a trap.
type Run = unsafe extern "C" fn(&Shape, *const *const u8) -> bool;

pub struct Kernel {
    pub name: String,
    pub parameters: Vec<Parameter>,
    pub run: Option<Run>,
}

// These three mirror those of `shim.h`.
#[repr(C)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
}

#[repr(C)]
#[derive(Clone)]
pub struct Parameter {
    pub size: usize,
    pub align: usize,
    pub is_pointer: bool,
}

#[repr(C)]
struct Entry {
    name: *const c_char,
    count: usize,
    parameters: *const Parameter,
    run: Option<Run>,
}

pub fn cubin(object: &Path) -> Vec<u8> {
    let bytes = std::fs::read(object).unwrap();
    [MAGIC, &bytes.len().to_ne_bytes(), &bytes].concat()
}

pub fn ptx(object: &Path) -> Vec<u8> {
    format!("{OBJECT}{}\0", object.display()).into_bytes()
}

pub unsafe fn read(image: *const u8) -> Result<Vec<Kernel>> {
    // An image has no length, so nothing is read past the first difference.
    let starts_with = |prefix: &[u8]| prefix.iter().enumerate().all(|(i, &b)| *image.add(i) == b);
    if starts_with(MAGIC) {
        let len = image.add(8).cast::<usize>().read_unaligned();
        return open(&compiler::store(from_raw_parts(image.add(16), len)));
    }
    if starts_with(b"\x7fELF") {
        return read_cubin(image);
    }
    let ptx = text(image.cast());
    if let Some(object) = ptx.strip_prefix(OBJECT) {
        return open(Path::new(object));
    }
    let first_line = ptx.lines().next().and_then(|line| line.strip_prefix("// Generated from "));
    match first_line.and_then(|rest| rest.strip_suffix(" by scripts/build_ptx.py.")) {
        Some(file) => open(&built_in(file).map_err(|log| (INVALID_PTX, log))?),
        None => read_ptx(&ptx),
    }
}

fn built_in(file: &str) -> std::result::Result<std::path::PathBuf, String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../src/backend/cuda/kernels");
    let read =
        |name: &str| std::fs::read_to_string(folder.join(name)).map_err(|e| format!("{name}: {e}"));
    let mut headers = Vec::new();
    for entry in folder.read_dir().map_err(|error| error.to_string())?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.ends_with(".cuh") {
            headers.push((name.clone(), read(&name)?));
        }
    }
    headers.sort();
    compiler::compile(&Source {
        name: file.to_owned(),
        text: read(file)?,
        headers,
        flags: Vec::new(),
    })
}

unsafe fn open(object: &Path) -> Result<Vec<Kernel>> {
    unsafe extern "C" {
        fn dlopen(path: *const c_char, flags: i32) -> *mut c_void;
        fn dlsym(library: *mut c_void, name: *const c_char) -> *const Entry;
        fn dlerror() -> *const c_char;
    }
    const RTLD_NOW: i32 = 2;
    let path = CString::new(object.as_os_str().as_encoded_bytes()).unwrap();
    let library = dlopen(path.as_ptr(), RTLD_NOW);
    if library.is_null() {
        return Err((INVALID_IMAGE, text(dlerror())));
    }
    let first = dlsym(library, c"stand_in_entries".as_ptr());
    let entries = (0..).map(|index| &*first.add(index)).take_while(|entry| entry.run.is_some());
    Ok(entries
        .map(|entry| Kernel {
            name: text(entry.name),
            parameters: from_raw_parts(entry.parameters, entry.count).to_vec(),
            run: entry.run,
        })
        .collect())
}

fn read_ptx(ptx: &str) -> Result<Vec<Kernel>> {
    let lines: Vec<_> = ptx.lines().filter_map(|line| line.split("//").next()).collect();
    let ptx = lines.join("\n");
    let syntax = || (INVALID_PTX, "ptxas fatal   : Parsing error: syntax error".to_owned());
    let version = ptx
        .trim_start()
        .strip_prefix(".version")
        .and_then(|rest| rest.split_whitespace().next()?.parse::<f32>().ok());
    if version.ok_or_else(syntax)? > 9.0 {
        return Err((UNSUPPORTED_PTX_VERSION, "ptxas fatal   : Unsupported .version".to_owned()));
    }
    let kernel = |entry: &str| {
        let head = entry.split_once('{')?.0;
        let (name, list) = head.split_once('(').unwrap_or((head, ")"));
        let list = list.split_once(')')?.0.split(',').filter(|text| !text.trim().is_empty());
        let parameters = list.map(ptx_parameter).collect::<Option<_>>()?;
        Some(Kernel { name: name.trim().to_owned(), parameters, run: None })
    };
    ptx.split(".entry").skip(1).map(kernel).collect::<Option<_>>().ok_or_else(syntax)
}

/// Reads the likes of `.param .u64 x` and `.param .align 8 .b8 x[16]`.
fn ptx_parameter(text: &str) -> Option<Parameter> {
    let bits = text
        .split(['.', ' ', '\t'])
        .find_map(|word| word.strip_prefix(['u', 's', 'f', 'b'])?.parse::<usize>().ok())?;
    let count = match text.split_once('[') {
        Some((_, rest)) => rest.split_once(']')?.0.parse().ok()?,
        None => 1,
    };
    Some(Parameter { size: bits / 8 * count, align: (bits / 8).max(1), is_pointer: false })
}

/// A real cubin has a section `.nv.info.NAME` for each kernel, with records of its parameters.
unsafe fn read_cubin(image: *const u8) -> Result<Vec<Kernel>> {
    const EM_CUDA: usize = 190;
    const SIZED_RECORD: usize = 4;
    const PARAMETER_RECORD: usize = 0x17;
    let number = |at: usize, len: usize| {
        from_raw_parts(image.add(at), len).iter().rfold(0, |sum, &byte| sum << 8 | byte as usize)
    };
    if number(4, 1) != 2 || number(18, 2) != EM_CUDA {
        return Err((INVALID_IMAGE, String::new()));
    }
    let section = |index| number(40, 8) + index * number(58, 2);
    let names = number(section(number(62, 2)) + 24, 8);
    let mut kernels = Vec::new();
    for header in (0..number(60, 2)).map(section) {
        let name = text(image.add(names + number(header, 4)).cast());
        let Some(name) = name.strip_prefix(".nv.info.") else { continue };
        let mut at = number(header + 24, 8);
        let (end, mut sizes) = (at + number(header + 32, 8), Vec::new());
        while at < end {
            if number(at + 1, 1) == PARAMETER_RECORD {
                sizes.push((number(at + 8, 2), number(at + 12, 4) >> 18));
            }
            at += 4 + if number(at, 1) == SIZED_RECORD { number(at + 2, 2) } else { 0 };
        }
        sizes.sort();
        let parameter = |(_, size): (usize, usize)| Parameter {
            size,
            align: 1 << size.trailing_zeros().min(3),
            is_pointer: false,
        };
        let parameters = sizes.into_iter().map(parameter).collect();
        kernels.push(Kernel { name: name.to_owned(), parameters, run: None });
    }
    Ok(kernels)
}
