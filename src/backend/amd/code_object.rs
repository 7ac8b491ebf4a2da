//! Reading a code object, which is the ELF file that AMD's compilers make.

use std::collections::HashMap;

use elf::ElfBytes;
use elf::abi::EM_AMDGPU;
use elf::endian::LittleEndian;
use rmpv::Value;

use crate::error::{Error, Result};

/// A note starts with three 32-bit numbers and its owner's name, which is `AMDGPU` padded to 8 bytes.
const NOTE_HEADER: usize = 20;

/// The size of each parameter, by the symbol of its kernel. HIP has no query for these.
pub(crate) type Parameters = HashMap<String, Vec<usize>>;

/// Reads the parameters of all kernels. The runtime takes no length, so an image that is not one whole code
/// object is refused here.
pub(crate) fn parameters(label: &str, image: &[u8]) -> Result<Parameters> {
    read(image).ok_or_else(|| {
        let reason = format!(
            "the image of {label:?} is truncated, or is not for an AMD GPU. `hipcc --genco` makes one code \
             object only with `--no-gpu-bundle-output`"
        );
        Error::invalid("code object", reason)
    })
}

fn read(image: &[u8]) -> Option<Parameters> {
    let file = ElfBytes::<LittleEndian>::minimal_parse(image)
        .ok()
        .filter(|it| it.ehdr.e_machine == EM_AMDGPU)?;
    let (note, _) = file.section_data(&file.section_header_by_name(".note").ok()??).ok()?;
    let metadata = rmpv::decode::read_value(&mut note.get(NOTE_HEADER..)?).ok()?;
    let kernel = |kernel: &Value| {
        // The runtime itself appends the hidden arguments, such as the size of the grid.
        let is_hidden = |it: &&Value| {
            it[".value_kind"].as_str().is_some_and(|kind| kind.starts_with("hidden_"))
        };
        let arguments =
            kernel[".args"].as_array().into_iter().flatten().filter(|it| !is_hidden(it));
        let sizes = arguments.map(|argument| argument[".size"].as_u64()?.try_into().ok());
        Some((kernel[".name"].as_str()?.to_owned(), sizes.collect::<Option<_>>()?))
    };
    metadata["amdhsa.kernels"].as_array()?.iter().map(kernel).collect()
}
