//! Reading compiled code: PTX, cubins and fat binaries.

pub(crate) mod inspect;
pub(crate) mod ptx;
pub(crate) mod symbols;

/// The first bytes of a fat binary.
pub(crate) const FAT_BINARY: [u8; 4] = 0xBA55_ED50u32.to_le_bytes();

/// The assembler's message, in NVRTC and in the driver, for a call of a function that has no body.
pub(crate) const UNRESOLVED: &str = "Unresolved extern function";
pub(crate) const NEEDS_LINKING: &str = "\n\nThis needs device linking, which is not supported. Define \
    each `__device__` function in the source or in a header that it includes, and launch kernels only \
    from the host.";

/// Whether `image` is shorter than its header says. The driver takes no length, so it would read
/// past the end of such an image.
pub(crate) fn is_truncated(image: &[u8]) -> bool {
    if image.starts_with(&elf::abi::ELFMAGIC) {
        // A cubin ends with its tables of sections and segments.
        return elf::ElfBytes::<elf::endian::AnyEndian>::minimal_parse(image).is_err();
    }
    let length = |header: &[u8]| {
        let rest = bytemuck::pod_read_unaligned::<u64>(&header[8..16]);
        rest.saturating_add(bytemuck::pod_read_unaligned::<u16>(&header[6..8]).into())
    };
    image.starts_with(&FAT_BINARY)
        && image.get(..16).is_none_or(|header| length(header) > image.len() as u64)
}
