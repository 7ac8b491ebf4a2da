//! Finding the kernels in an image. Those of PTX can run.

use std::slice::from_raw_parts;
use std::sync::Arc;

use gpu_futures_ptx as ptx;

use crate::code::{Code, INVALID_IMAGE, INVALID_PTX, NO_BINARY_FOR_GPU, UNSUPPORTED_PTX_VERSION};
use crate::control::text;
use crate::machine::{Machine, ptx_version};

/// Starts one of our cubins. Its architecture and its release end the line, and PTX follows.
const CUBIN: &str = "// Stand-in cubin: ";

/// A code and a log.
type Result<T> = std::result::Result<T, (Code, String)>;

pub struct Kernel {
    pub name: String,
    pub parameters: Vec<Parameter>,
    /// `None` in a real cubin.
    pub code: Option<(std::result::Result<ptx::Kernel, ptx::Refusal>, Arc<ptx::Module>)>,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// All zeros for a launch without clusters.
    pub cluster: [u32; 3],
    pub cooperative: bool,
    pub programmatic: bool,
}

pub struct Parameter {
    pub offset: usize,
    pub size: usize,
}

pub fn cubin(ptx: &[u8], architecture: usize, release: usize) -> Vec<u8> {
    [format!("{CUBIN}{architecture} {release}\n").as_bytes(), ptx].concat()
}

/// `ptx`, as if another release had made it for another architecture.
pub fn relabel(ptx: &str, architecture: usize, release: usize) -> Vec<u8> {
    let version = ptx_version(release) as f32 / 10.0;
    let body = ptx.find(".address_size").map_or("", |at| &ptx[at..]);
    format!(".version {version:.1}\n.target sm_{architecture}\n{body}\0").into_bytes()
}

pub struct Image {
    pub kernels: Vec<Kernel>,
    /// `None` for a real cubin.
    pub code: Option<Arc<ptx::Module>>,
}

pub unsafe fn read(image: *const u8, machine: Machine) -> Result<Image> {
    // An image has no length, so nothing is read past the first difference.
    if b"\x7fELF".iter().enumerate().all(|(at, &byte)| *image.add(at) == byte) {
        return read_cubin(image, machine).map(|kernels| Image { kernels, code: None });
    }
    let ptx = text(image.cast());
    let lines: Vec<_> = ptx.lines().filter_map(|line| line.split("//").next()).collect();
    let code = lines.join("\n");
    match ptx.strip_prefix(CUBIN).map(str::split_whitespace) {
        Some(mut words) => {
            let [architecture, release] = [(); 2].map(|()| words.next().unwrap().parse().unwrap());
            check_cubin(architecture, release, machine)?;
        }
        None => check_ptx(&code, machine)?,
    }
    let refuse = |refusal| (INVALID_PTX, format!("ptxas fatal   : {refusal}"));
    let module = Arc::new(ptx::Module::load(ptx.as_bytes()).map_err(refuse)?);
    let names = code.split(".entry").skip(1).filter_map(|rest| rest.split(['(', '{']).next());
    let kernel = |name: &str| {
        let code = ptx::Kernel::find(&module, name.trim())?;
        let ranges = code.iter().flat_map(|kernel| &kernel.entry.parameters);
        let parameters = ranges.map(|it| Parameter { offset: it.start, size: it.len() }).collect();
        let code = Some((code, Arc::clone(&module)));
        Some(Kernel { name: name.trim().to_owned(), parameters, code })
    };
    Ok(Image { kernels: names.filter_map(kernel).collect(), code: Some(module) })
}

/// A driver takes the cubins of every release of its own major version, and of older ones.
fn check_cubin(architecture: usize, release: usize, machine: Machine) -> Result<()> {
    if release / 1000 > machine.driver / 1000 {
        Err((INVALID_IMAGE, String::new()))
    } else if machine.runs(architecture) {
        Ok(())
    } else {
        Err((NO_BINARY_FOR_GPU, String::new()))
    }
}

fn syntax_error() -> (Code, String) {
    (INVALID_PTX, "ptxas fatal   : Parsing error: syntax error".to_owned())
}

fn check_ptx(ptx: &str, machine: Machine) -> Result<()> {
    let mut words = ptx.split([' ', '\t', '\r', '\n', ',']).filter(|word| !word.is_empty());
    let [Some(".version"), Some(version), Some(".target"), Some(target)] =
        std::array::from_fn(|_| words.next())
    else {
        return Err(syntax_error());
    };
    let number = |text: &str| text.parse::<usize>().map_err(|_| syntax_error());
    if number(&version.replace('.', ""))? > ptx_version(machine.driver) {
        return Err((UNSUPPORTED_PTX_VERSION, "ptxas fatal   : Unsupported .version".to_owned()));
    }
    if number(target.trim_matches(|c: char| !c.is_ascii_digit()))? > machine.architecture {
        let log = "ptxas fatal   : SM version specified by .target is higher than the GPU's";
        return Err((INVALID_PTX, log.to_owned()));
    }
    Ok(())
}

/// A real cubin has a section `.nv.info.NAME` for each kernel, with records of its parameters.
unsafe fn read_cubin(image: *const u8, machine: Machine) -> Result<Vec<Kernel>> {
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
    // Version 8 of the format moved the architecture, and put the release into a note.
    let is_newer = number(8, 1) >= 8;
    let architecture = number(48 + usize::from(is_newer), 1);
    let (mut kernels, mut release) = (Vec::new(), if is_newer { 128 } else { number(20, 4) });
    for header in (0..number(60, 2)).map(section) {
        let name = text(image.add(names + number(header, 4)).cast());
        if name == ".note.nv.cuinfo" {
            release = number(number(header + 24, 8) + 28, 4);
        }
        let Some(name) = name.strip_prefix(".nv.info.") else { continue };
        let mut at = number(header + 24, 8);
        let (end, mut sizes) = (at + number(header + 32, 8), Vec::new());
        while at < end {
            if number(at + 1, 1) == PARAMETER_RECORD {
                sizes.push((number(at + 8, 2), number(at + 10, 2), number(at + 12, 4) >> 18));
            }
            at += 4 + if number(at, 1) == SIZED_RECORD { number(at + 2, 2) } else { 0 };
        }
        sizes.sort();
        let parameters =
            sizes.into_iter().map(|(_, offset, size)| Parameter { offset, size }).collect();
        kernels.push(Kernel { name: name.to_owned(), parameters, code: None });
    }
    check_cubin(architecture, release / 10 * 1000, machine).map(|()| kernels)
}
