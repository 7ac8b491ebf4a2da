//! Kernels from files, libraries, fat binaries and cubins.

use std::ffi::CString;
use std::fs;

use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use crate::support::*;

#[test]
fn a_module_loads_from_a_file_with_either_line_ending() {
    reports_nothing(|| {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("kérnel.ptx");
        let path = CString::new(file.to_str().unwrap()).unwrap();
        assert_eq!(status!(cuModuleLoad(&mut 0usize, path.as_ptr())), 301);
        for ending in ["\n", "\r\n"] {
            fs::write(&file, ptx(COPY_WORD).to_str().unwrap().replace('\n', ending)).unwrap();
            assert_copies(function_of(made!(cuModuleLoad(path.as_ptr()))));
        }
    });
}

#[test]
fn ptx_that_does_not_load_says_why() {
    let cases: [(_, &[_]); 3] = [
        ((".version 8.0\n.target sm_80\n.entry {", 218), &["line 3 of the PTX"]),
        ((".version 8.7\n.target sm_120\n", 218), &["--arch sm_120"]),
        ((".version 99.0\n.target sm_80\n", 222), &["version 99.0"]),
    ];
    each(&cases, |(text, code)| {
        assert_eq!(
            status!(cuModuleLoadData(&mut 0usize, CString::new(text).unwrap().as_ptr())),
            code
        );
    });
}

#[test]
fn a_library_has_one_instance_in_each_context() {
    reports_nothing(|| {
        let image = ptx("ld.global.u32 v, [seven]; st.u32 [y], v;");
        let library = made!(cuLibraryLoadData(image.as_ptr(), NULL, NULL, 0, NULL, NULL, 0));
        let kernel = made!(cuLibraryGetKernel(library, c"k".as_ptr()));
        cu!(cuMemsetD32_v2(made!(cuLibraryGetGlobal(NULL, library, c"seven".as_ptr())), 8, 1usize));
        let read = |function| {
            let y = upload(&[0u32]);
            assert_eq!(launch(function, 1, NULL, [0, y]), 0);
            download::<u32>(y, 1)[0]
        };
        assert_eq!([kernel, made!(cuKernelGetFunction(kernel))].map(read), [8, 8]);
        made!(cuCtxCreate_v2(0, 1));
        assert_eq!(read(kernel), 7);
        cu!(cuLibraryUnload(library));
    });
}

#[test]
fn arguments_may_come_in_one_buffer() {
    reports_nothing(|| {
        let (copy, buffer) = (kernel(COPY_WORD), [upload(&[3u32]), upload(&[0u32])]);
        for (size, code) in [(15usize, 1), (16, 0)] {
            let extra = [1, buffer.as_ptr() as usize, 2, &raw const size as usize, 0];
            assert_eq!(
                status!(cuLaunchKernel(copy, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, extra.as_ptr())),
                code
            );
        }
        assert_eq!(download::<u32>(buffer[1], 1), [3]);
    });
}

const PTX: u64 = 1;
const CUBIN: u64 = 2;
const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;

/// Packs entries of a kind, an architecture and a compression as `nvcc` does. `scripts/judge.py`
/// checks the fat binaries of the real `nvcc`.
fn fat_binary(entries: &[(u64, u64, u64, &[u8])]) -> Vec<u8> {
    let mut body = Vec::new();
    for &(kind, architecture, compression, bytes) in entries {
        let packed = match compression {
            LZ4 => lz4_flex::block::compress(bytes),
            ZSTD => compress_to_vec(bytes, CompressionLevel::Fastest),
            _ => bytes.to_vec(),
        };
        let len = packed.len() as u64;
        let header =
            [kind | 64 << 32, len, len, architecture << 32, 0, compression, 0, bytes.len() as u64];
        body.extend(header.into_iter().flat_map(u64::to_le_bytes).chain(packed));
    }
    [0x0010_0001_BA55_ED50, body.len() as u64]
        .into_iter()
        .flat_map(u64::to_le_bytes)
        .chain(body)
        .collect()
}

#[test]
fn a_fat_binary_gives_its_newest_ptx_that_fits() {
    each(&[0, LZ4, ZSTD].map(|it| (it, &[][..])), |compression| {
        let [older, right] = ["trap;", COPY_WORD].map(|body| ptx(body).into_bytes_with_nul());
        let image = fat_binary(&[
            (CUBIN, 90, 0, b"\x7fELF"),
            (PTX, 75, compression, &older),
            (PTX, 80, compression, &right),
            (PTX, 120, compression, b".version 8.7\n.target sm_120\n"),
        ]);
        assert_copies(function_of(made!(cuModuleLoadData(image.as_ptr()))));
        let wrapper = [0x1_4662_43B1, image.as_ptr() as usize, 0];
        assert_copies(function_of(made!(cuModuleLoadFatBinary(wrapper.as_ptr()))));
    });
}

#[test]
fn a_truncated_fat_binary_is_refused() {
    reports(&["the fat binary is damaged"], || {
        let (image, file) = (
            fat_binary(&[(PTX, 80, LZ4, ptx("").as_bytes())]),
            tempfile::NamedTempFile::new().unwrap(),
        );
        let path = CString::new(file.path().to_str().unwrap()).unwrap();
        for len in 4..image.len() {
            fs::write(&file, &image[..len]).unwrap();
            assert_eq!(status!(cuModuleLoad(&mut 0usize, path.as_ptr())), 200);
        }
    });
}

/// Compiles a kernel like [`COPY_WORD`] to a cubin, with the NVRTC in `library`.
fn cubin_from(library: impl AsRef<std::ffi::OsStr>) -> Vec<u8> {
    // SAFETY: loading NVRTC has no preconditions.
    let nvrtc = unsafe { libloading::Library::new(library.as_ref()) }.unwrap();
    let call = |name: &str, [a, b, c]: [usize; 3]| {
        // SAFETY: each of these functions takes at most six integers, of which the last three are 0.
        let function = unsafe {
            nvrtc.get::<extern "C" fn(usize, usize, usize, usize, usize, usize) -> u32>(name)
        };
        assert_eq!(function.unwrap()(a, b, c, 0, 0, 0), 0, "{name}");
    };
    let source = c"extern \"C\" __global__ void k(int* x, int* y) { *y = *x; }";
    let (mut program, mut size, options) = (0usize, 0usize, [c"-arch".as_ptr(), c"sm_90".as_ptr()]);
    call("nvrtcCreateProgram", [&raw mut program as usize, source.as_ptr() as usize, 0]);
    call("nvrtcCompileProgram", [program, 2, options.as_ptr() as usize]);
    call("nvrtcGetCUBINSize", [program, &raw mut size as usize, 0]);
    let mut cubin = vec![0; size];
    call("nvrtcGetCUBIN", [program, cubin.as_mut_ptr() as usize, 0]);
    cubin
}

#[test]
fn a_real_cubin_does_not_launch_and_says_how_to_get_ptx() {
    let Some(real) = toolkit_file("libnvrtc.so.13") else { return };
    reports(&["kernel `k` cannot run", "nvcc -ptx"], || {
        // The stand-in's own cubin holds PTX. Compiling it also loads NVRTC's built-ins.
        assert_copies(function_of(made!(cuModuleLoadData(cubin_from("libnvrtc.so").as_ptr()))));
        let cubin = cubin_from(real);
        for image in [fat_binary(&[(CUBIN, 90, ZSTD, &cubin)]), cubin] {
            assert_eq!(
                launch(function_of(made!(cuModuleLoadData(image.as_ptr()))), 1, NULL, [0, 0]),
                209
            );
        }
    });
}
