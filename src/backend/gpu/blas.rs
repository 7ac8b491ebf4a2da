//! Matrix products through cuBLAS, which is loaded on first use.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::memory::Allocator;
use crate::backend::nvidia::driver::Raw;
use crate::backend::nvidia::library::{Library, Releases, Version, functions};
use crate::backend::nvidia::{driver, exit};
use crate::backend::{ElementType, Gemm, MatrixLayout, Memory, Region, Target};
use crate::error::{Error, Result};
use crate::util::offload::stalling;

type Handle = *mut c_void;
type Factor = *const c_void;

functions! {
    struct Cublas {
        fn cublasCreate_v2(*mut Handle);
        fn cublasSetMathMode(Handle, u32);
        fn cublasSetStream_v2(Handle, CUstream);
        fn cublasSetWorkspace_v2(Handle, u64, usize);
        fn cublasGemmEx(
            Handle, u32, u32, c_int, c_int, c_int, Factor, u64, u32, c_int, u64, u32, c_int,
            Factor, u64, u32, c_int, u32, c_int
        );
        fn cublasGemmStridedBatchedEx(
            Handle, u32, u32, c_int, c_int, c_int, Factor, u64, u32, c_int, i64, u64, u32, c_int, i64,
            Factor, u64, u32, c_int, i64, c_int, u32, c_int
        );
        fn cublasGetProperty(u32, *mut c_int);
    }
    optional {}
}

const COMPUTE_32F: u32 = 68;
const COMPUTE_64F: u32 = 70;
const DEFAULT_ALGORITHM: c_int = -1;
/// Without this math mode, cuBLAS may add the partial results of a split sum in half precision.
const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;

static CUBLAS: Releases<Cublas> = Releases::new(
    "cuBLAS",
    ["libcublas.so", "libcublas.so.13", "libcublas.so.12", "cublas64_13.dll", "cublas64_12.dll"],
    ["libcublasLt.so.", "cublasLt64_"],
    "install the CUDA toolkit or NVIDIA's wheel (nvidia-cublas, or nvidia-cublas-cu12)",
    load,
);

fn load(library: &Library, _: &Path) -> Result<(Version, Cublas)> {
    let cublas = Cublas::load(library)?;
    let mut version = Version::default();
    for (property, part) in [(0, &mut version.major), (1, &mut version.minor)] {
        // SAFETY: the pointer is to a local.
        check("cublasGetProperty", unsafe { (cublas.cublasGetProperty)(property, part) })?;
    }
    Ok((version, cublas))
}

/// Returns the first cuBLAS release that the driver and the GPU can run. From sm_100 on, 12.8 or
/// later is preferred, since earlier releases have only PTX for those GPUs.
fn choose(target: Target) -> Result<&'static Cublas> {
    let architecture = driver::architecture(target);
    let driver = driver::version();
    let runs = |(version, _): &(Version, _)| {
        driver.is_some_and(|driver| version.major <= driver.major)
            && (version.major < 13 || architecture >= 75)
    };
    let knows_gpu = |(version, _): &(Version, _)| {
        architecture < 100 || *version >= Version { major: 12, minor: 8 }
    };
    let found = CUBLAS.iter().filter(runs).find(knows_gpu).or_else(|| CUBLAS.iter().find(runs));
    found.map(|(_, cublas)| cublas).ok_or_else(|| CUBLAS.refusal(driver, target))
}

/// The cuBLAS workspace of one stream, which is allocated on first use.
///
/// With cuBLAS's default workspace, results depend on what other streams are doing. A captured
/// product would also allocate memory, which fails on a GPU without memory pools.
pub(super) struct Workspace {
    blas: &'static Blas,
    allocator: &'static Allocator,
    memory: OnceLock<Memory>,
}

impl Workspace {
    pub(super) fn new(blas: &'static Blas, allocator: &'static Allocator) -> Self {
        Self { blas, allocator, memory: OnceLock::new() }
    }

    pub(super) fn is_allocated(&self) -> bool {
        self.memory.get().is_some()
    }

    /// The workspace's address and size. The size is the one that NVIDIA recommends.
    fn get(&self) -> Result<(u64, usize)> {
        let bytes = if driver::architecture(self.blas.target) >= 90 { 32 << 20 } else { 4 << 20 };
        if let Some(memory) = self.memory.get() {
            return Ok((memory.address(), bytes));
        }
        let spare = self.blas.spare_workspaces.lock().pop();
        let memory = spare.map_or_else(|| self.allocator.alloc_now(bytes), Ok)?;
        Ok((self.memory.get_or_init(|| memory).address(), bytes))
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.blas.spare_workspaces.lock().extend(self.memory.take());
    }
}

/// One device's cuBLAS handle. The handle is never destroyed, because that would wait for the
/// device. All streams share it, since creating a handle stalls and costs tens of MiB.
pub(super) struct Blas {
    target: Target,
    started: Mutex<Option<Started>>,
    /// The workspaces of dropped streams. They are freed with the device's other spare memory.
    pub(super) spare_workspaces: Mutex<Vec<Memory>>,
}

struct Started {
    cublas: &'static Cublas,
    handle: Raw<Handle>,
    /// The element types for which a product has already been queued.
    types: Vec<ElementType>,
}

impl Blas {
    pub(super) fn new(target: Target) -> Self {
        Self { target, started: Mutex::default(), spare_workspaces: Mutex::default() }
    }

    /// # Safety
    ///
    /// The operands are those of a checked product with no dimension of zero, and
    /// the contract of [`work::submit`](super::work::submit) holds.
    pub(super) unsafe fn multiply(
        &self,
        stream: CUstream,
        workspace: &Workspace,
        [to, left, right]: [&Region; 3],
        gemm: &Gemm,
    ) -> Result<()> {
        let single = [gemm.alpha as f32, gemm.beta as f32];
        let double = [gemm.alpha, gemm.beta];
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
        // The lock is held until the product is queued, since the stream is a setting of the
        // handle.
        let mut slot = self.started.lock();
        let Started { cublas, handle: Raw(handle), types } = match &mut *slot {
            Some(started) => started,
            None => slot.insert(start(self.target)?),
        };
        let handle = *handle;
        let (address, bytes) = workspace.get()?;
        // SAFETY: the handle and the stream are live.
        check("cublasSetStream", unsafe { (cublas.cublasSetStream_v2)(handle, stream) })?;
        // SAFETY: the workspace has `bytes` bytes. (`cublasSetStream` resets the workspace.)
        let status = unsafe { (cublas.cublasSetWorkspace_v2)(handle, address, bytes) };
        check("cublasSetWorkspace", status)?;
        // cuBLAS is column-major, so it sees the matrices transposed: toᵀ = rightᵀ × leftᵀ.
        let [m, n, k, batch] =
            [gemm.shape.columns, gemm.shape.rows, gemm.shape.inner, gemm.batch].map(|n| n as c_int);
        let describe = |region: &Region, MatrixLayout { is_transposed, leading, stride }| {
            (region.address, u32::from(is_transposed), leading as c_int, stride as i64)
        };
        let (a, op_a, lda, stride_a) = describe(right, gemm.right);
        let (b, op_b, ldb, stride_b) = describe(left, gemm.left);
        let (c, _, ldc, stride_c) = describe(to, gemm.to);
        let name = if batch == 1 { "cublasGemmEx" } else { "cublasGemmStridedBatchedEx" };
        #[rustfmt::skip]
        let product = || match batch {
            // SAFETY: the caller's promise. The two factors are read before the call returns.
            1 => unsafe {
                (cublas.cublasGemmEx)(
                    handle, op_a, op_b, m, n, k, alpha, a, data, lda, b, data, ldb, beta, c, data,
                    ldc, compute, DEFAULT_ALGORITHM,
                )
            },
            // SAFETY: as above.
            _ => unsafe {
                (cublas.cublasGemmStridedBatchedEx)(
                    handle, op_a, op_b, m, n, k, alpha, a, data, lda, stride_a, b, data, ldb,
                    stride_b, beta, c, data, ldc, stride_c, batch, compute, DEFAULT_ALGORITHM,
                )
            },
        };
        if types.contains(&to.element) {
            return check(name, product());
        }
        // This is the first product of its type. cuBLAS loads kernels lazily, which stalls, and may
        // register an exit handler that unloads them.
        let status = stalling(product);
        types.extend((status == 0).then_some(to.element));
        exit::run_first();
        check(name, status)
    }
}

/// Creates the handle, which belongs to the current context. The context must be entered.
fn start(target: Target) -> Result<Started> {
    let cublas = choose(target)?;
    let mut handle = null_mut();
    // SAFETY: the pointer is to a local.
    let status = stalling(|| unsafe { (cublas.cublasCreate_v2)(&mut handle) });
    exit::run_first();
    check("cublasCreate", status)?;
    // SAFETY: the handle is live.
    let status =
        unsafe { (cublas.cublasSetMathMode)(handle, DISALLOW_REDUCED_PRECISION_REDUCTION) };
    check("cublasSetMathMode", status)?;
    Ok(Started { cublas, handle: Raw(handle), types: Vec::new() })
}

fn check(call: &'static str, code: u32) -> Result<()> {
    let message = match code {
        0 => return Ok(()),
        1 => "cuBLAS could not start; check that it is no newer than the driver",
        3 => "cuBLAS is out of memory; drop buffers",
        7 => "cuBLAS refused an argument",
        8 | 15 => "cuBLAS cannot do this on this GPU",
        13 => "cuBLAS could not launch its kernel",
        _ => "cuBLAS failed",
    };
    Err(Error::Driver { call, code, message: message.to_owned() })
}
