//! Real cubins. Their kernels, parameters and variables can be listed, but their code cannot run.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ops::Range;

use elf::ElfBytes;
use elf::endian::LittleEndian;

use super::image::*;
use crate::code::{INVALID_IMAGE, NO_BINARY_FOR_GPU};
use crate::machine::Machine;

pub const MAGIC: &[u8] = b"\x7fELF";
pub const HEADER: usize = 64;

type File<'a> = ElfBytes<'a, LittleEndian>;

/// Returns the size of a cubin.
pub fn len(header: &[u8]) -> Option<usize> {
    end_of_tables(header).filter(|_| number(header, 18, 2) == Some(elf::abi::EM_CUDA.into()))
}

/// Returns the size of an ELF file that ends with its table of sections or of segments.
pub fn end_of_tables(header: &[u8]) -> Option<usize> {
    let end = |offset, size, count| {
        number(header, offset, 8)?.checked_add(number(header, size, 2)? * number(header, count, 2)?)
    };
    Some(end(32, 54, 56)?.max(end(40, 58, 60)?))
}

/// A driver takes the cubins of every release of its own major version, and of older versions.
pub fn check(architecture: usize, release: usize, machine: Machine) -> Result<(), Failure> {
    if release / 1000 > machine.driver() / 1000 {
        fail(
            INVALID_IMAGE,
            format!("the cubin is from CUDA {}, which is newer than the driver", release / 1000),
        )
    } else if machine.runs(architecture) {
        Ok(())
    } else {
        let device = machine.architecture;
        fail(
            NO_BINARY_FOR_GPU,
            format!(
                "the cubin is for sm_{architecture}, and the device is sm_{device}. {HOW_TO_GET_PTX}"
            ),
        )
    }
}

pub fn read(bytes: &[u8], machine: Machine) -> Result<Image, Failure> {
    let Some((image, architecture, release)) = parse(bytes) else {
        return fail(INVALID_IMAGE, "the image is a damaged cubin, or an ELF file of another kind");
    };
    check(architecture, release / 10 * 1000, machine).map(|()| image)
}

/// Returns the contents, the architecture and the release, of which 128 stands for CUDA 12.8.
fn parse(bytes: &[u8]) -> Option<(Image, usize, usize)> {
    let file =
        File::minimal_parse(bytes).ok().filter(|it| it.ehdr.e_machine == elf::abi::EM_CUDA)?;
    // Version 8 of the format moved the architecture, and put the release into a note.
    let is_newer = file.ehdr.abiversion >= 8;
    let architecture = number(bytes, 48 + usize::from(is_newer), 1)?;
    let mut release = if is_newer { 128 } else { number(bytes, 20, 4)? };
    let (sections, names) = file.section_headers_with_strtab().ok()?;
    let mut kernels = Vec::new();
    for section in sections? {
        let name = names?.get(section.sh_name as usize).ok()?;
        let data = || Some(file.section_data(&section).ok()?.0);
        if name == ".note.nv.cuinfo" {
            release = number(data()?, 28, 4)?;
        } else if let Some(symbol) = name.strip_prefix(".nv.info.") {
            let body = Body::Cubin { parameters: parameters(data()?)? };
            let resources = Resources::typical(architecture);
            kernels.push(Kernel { symbol: CString::new(symbol).ok()?, resources, body });
        }
    }
    Some((Image { kernels, variables: Variables::Cubin(variables(&file)?) }, architecture, release))
}

/// Reads a kernel's section `.nv.info.NAME`, which has a record for each parameter.
fn parameters(mut records: &[u8]) -> Option<Vec<Range<usize>>> {
    const SIZED_RECORD: u8 = 4;
    const PARAMETER_RECORD: u8 = 0x17;
    let mut by_index = BTreeMap::new();
    while let &[format, attribute, ..] = records {
        if attribute == PARAMETER_RECORD {
            let (offset, size) = (number(records, 10, 2)?, number(records, 12, 4)? >> 18);
            by_index.insert(number(records, 8, 2)?, offset..offset + size);
        }
        let payload = if format == SIZED_RECORD { number(records, 2, 2)? } else { 0 };
        records = records.get(4 + payload..)?;
    }
    Some(by_index.into_values().collect())
}

fn variables(file: &File) -> Option<BTreeMap<String, Vec<u8>>> {
    const CUDA_OBJECT: u8 = 13;
    let (symbols, names) = file.symbol_table().ok()??;
    let objects = symbols.iter().filter(|symbol| {
        matches!(symbol.st_symtype(), elf::abi::STT_OBJECT | CUDA_OBJECT) && symbol.st_size > 0
    });
    let variable = |symbol: elf::symbol::Symbol| {
        Some((
            names.get(symbol.st_name as usize).ok()?.to_owned(),
            vec![0; symbol.st_size as usize],
        ))
    };
    objects.map(variable).collect()
}
