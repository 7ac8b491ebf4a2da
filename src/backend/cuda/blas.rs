//! Matrix products through cuBLAS, which is loaded at the first one.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::driver::Raw;
use super::library::{Library, functions};
use crate::backend::{ElementType, MatMulShape, Region};
use crate::error::{Error, Result};

type Handle = *mut c_void;
type Factor = *const c_void;

functions! {
    struct Cublas {
        fn cublasCreate_v2(*mut Handle);
        fn cublasSetMathMode(Handle, u32);
        fn cublasSetStream_v2(Handle, CUstream);
        fn cublasGemmEx(
            Handle, u32, u32, c_int, c_int, c_int, Factor, u64, u32, c_int, u64, u32, c_int,
            Factor, u64, u32, c_int, u32, c_int
        );
    }
}

const NOT_TRANSPOSED: u32 = 0;
const COMPUTE_32F: u32 = 68;
const COMPUTE_64F: u32 = 70;
const DEFAULT_ALGORITHM: c_int = -1;
/// Without this, the parts of a split sum may be added in half precision.
const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;

fn cublas() -> Result<&'static Cublas> {
    static CUBLAS: LazyLock<Result<Cublas>> = LazyLock::new(|| {
        let files = [
            "libcublas.so",
            "libcublas.so.13",
            "libcublas.so.12",
            "cublas64_13.dll",
            "cublas64_12.dll",
        ];
        let cure = "put the CUDA toolkit's libraries on the library path";
        Cublas::load(&Library::open("cuBLAS", &files, cure)?)
    });
    CUBLAS.as_ref().map_err(Clone::clone)
}

/// One device's handle, which is never destroyed, as that would wait for the device.
///
/// All streams share it, since making one stalls and costs tens of MiB. It keeps its default
/// workspace, which cuBLAS shares out among streams, and replaces during a graph's capture.
#[derive(Default)]
pub(super) struct Blas(Mutex<Option<Raw<Handle>>>);

impl Blas {
    /// # Safety
    ///
    /// The operands are those of a checked [`Work::MatMul`](crate::backend::Work::MatMul) with no
    /// dimension of zero, and the contract of [`work::submit`](super::work::submit) holds.
    pub(super) unsafe fn multiply(
        &self,
        stream: CUstream,
        [to, left, right]: [&Region; 3],
        shape: MatMulShape,
    ) -> Result<()> {
        let (single, double) = ([1.0f32, 0.0], [1.0f64, 0.0]);
        let single = single.each_ref().map(|factor| std::ptr::from_ref(factor).cast());
        let double = double.each_ref().map(|factor| std::ptr::from_ref(factor).cast());
        // The codes of `cudaDataType`.
        let (data, compute, [alpha, beta]) = match to.element {
            ElementType::F32 => (0, COMPUTE_32F, single),
            ElementType::F64 => (1, COMPUTE_64F, double),
            ElementType::F16 => (2, COMPUTE_32F, single),
            ElementType::Bf16 => (14, COMPUTE_32F, single),
            other => return Err(Error::unsupported(format!("matrices of {other}"))),
        };
        let cublas = cublas()?;
        // Held to the end, since the stream is a setting of the handle.
        let mut slot = self.0.lock();
        let Raw(handle) = match *slot {
            Some(handle) => handle,
            None => *slot.insert(create(cublas)?),
        };
        // SAFETY: the handle and the stream are live.
        check("cublasSetStream", unsafe { (cublas.cublasSetStream_v2)(handle, stream) })?;
        // cuBLAS goes by columns, so to it our matrices are transposed: toᵀ = rightᵀ × leftᵀ.
        let [m, n, k] = [shape.columns, shape.rows, shape.inner].map(|size| size as c_int);
        let (a, b, c, op) = (right.address, left.address, to.address, NOT_TRANSPOSED);
        // SAFETY: the caller's promise. The two factors are read before the call returns.
        #[rustfmt::skip]
        let status = unsafe {
            (cublas.cublasGemmEx)(
                handle, op, op, m, n, k, alpha, a, data, m, b, data, k, beta, c, data, m, compute,
                DEFAULT_ALGORITHM,
            )
        };
        check("cublasGemmEx", status)
    }
}

/// Needs the context entered, to which the handle then belongs.
fn create(cublas: &Cublas) -> Result<Raw<Handle>> {
    let mut handle = null_mut();
    // SAFETY: the pointer is to a local.
    check("cublasCreate", unsafe { (cublas.cublasCreate_v2)(&mut handle) })?;
    // SAFETY: the handle is live.
    let status =
        unsafe { (cublas.cublasSetMathMode)(handle, DISALLOW_REDUCED_PRECISION_REDUCTION) };
    check("cublasSetMathMode", status).map(|()| Raw(handle))
}

fn check(call: &'static str, code: u32) -> Result<()> {
    let message = match code {
        0 => return Ok(()),
        1 => "cuBLAS could not start; check that it is no newer than the driver",
        3 => "cuBLAS is out of memory; drop buffers and call `Device::trim`",
        7 => "cuBLAS refused an argument",
        8 | 15 => "cuBLAS cannot do this on this GPU",
        13 => "cuBLAS could not launch its kernel",
        _ => "cuBLAS failed",
    };
    Err(Error::Driver { call, code, message: message.to_owned() })
}
