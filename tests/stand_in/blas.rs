//! As much of cuBLAS as a matrix product needs.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::code::{Code, Result, require};
use crate::context::{atexit, refuse_held_streams};
use crate::control::violation;
use crate::machine::architectures;
use crate::worker::Op;
use crate::world::{Handle, Locked, Table};

const NOT_INITIALIZED: Code = 1;
const ALLOC_FAILED: Code = 3;
const INVALID_VALUE: Code = 7;
const ARCH_MISMATCH: Code = 8;
const EXECUTION_FAILED: Code = 13;
const NOT_SUPPORTED: Code = 15;

/// The workspaces of the products that are running.
static BUSY: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

#[derive(Default)]
pub struct Blas {
    pub handles: Table<Settings>,
    /// The types whose kernels each context has loaded.
    loaded: BTreeSet<(Handle, Type)>,
}

#[derive(Clone, Copy, Default)]
pub struct Settings {
    stream: Handle,
    /// `None` stands for the default pool, and address 0 for no workspace.
    workspace: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Type {
    F32,
    F64,
    F16,
    Bf16,
}

impl Type {
    fn of_data(code: u32) -> Result<Self> {
        match code {
            0 => Ok(Self::F32),
            1 => Ok(Self::F64),
            2 => Ok(Self::F16),
            14 => Ok(Self::Bf16),
            _ => Err(NOT_SUPPORTED),
        }
    }

    /// The type of the two factors, for a `cublasComputeType_t`.
    fn of_compute(code: u32) -> Result<Self> {
        match code {
            64 | 65 => Ok(Self::F16),
            68 | 69 | 74 | 75 | 77 => Ok(Self::F32),
            70 | 71 => Ok(Self::F64),
            _ => Err(NOT_SUPPORTED),
        }
    }

    fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    unsafe fn read(self, at: usize) -> f64 {
        match self {
            Self::F32 => f64::from(*(at as *const f32)),
            Self::F64 => *(at as *const f64),
            Self::F16 => widen(*(at as *const u16), 10),
            Self::Bf16 => widen(*(at as *const u16), 7),
        }
    }

    unsafe fn write(self, at: usize, value: f64) {
        match self {
            Self::F32 => *(at as *mut f32) = value as f32,
            Self::F64 => *(at as *mut f64) = value,
            Self::F16 => *(at as *mut u16) = narrow(value, 10),
            Self::Bf16 => *(at as *mut u16) = narrow(value, 7),
        }
    }
}

/// The value of a 16-bit float with that many bits of fraction.
fn widen(bits: u16, fraction: i32) -> f64 {
    let (top, one) = (0x7fff >> fraction, 1 << fraction);
    let (exponent, digits) = (i32::from(bits & 0x7fff) >> fraction, i32::from(bits) % one);
    let size = match exponent {
        _ if exponent == top && digits == 0 => f64::INFINITY,
        _ if exponent == top => f64::NAN,
        0 => f64::from(digits) * 2f64.powi(1 - top / 2 - fraction),
        _ => f64::from(one + digits) * 2f64.powi(exponent - top / 2 - fraction),
    };
    if bits >> 15 == 1 { -size } else { size }
}

/// The inverse of [`widen`], rounding to even.
fn narrow(value: f64, fraction: i32) -> u16 {
    if value.is_nan() {
        return 0x7fff;
    }
    let top = 0x7fff >> fraction;
    let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023 + top / 2).clamp(1, top);
    let digits = (value.abs() / 2f64.powi(exponent - top / 2 - fraction)).round_ties_even() as i32;
    let size = ((exponent - 1) << fraction).saturating_add(digits).min(top << fraction);
    size as u16 | u16::from(value.is_sign_negative()) << 15
}

/// Stored by columns.
#[derive(Clone, Copy)]
struct Matrix {
    address: usize,
    element: Type,
    stride: i32,
    is_transposed: bool,
}

impl Matrix {
    fn new(address: usize, element: Type, stride: i32, operation: u32) -> Self {
        Self { address, element, stride, is_transposed: operation != 0 }
    }

    fn at(self, row: usize, column: usize) -> usize {
        let (inner, outer) = if self.is_transposed { (column, row) } else { (row, column) };
        self.address + (inner + outer * self.stride as usize) * self.element.size()
    }

    unsafe fn columns(self, rows: usize, columns: usize) -> Vec<Vec<f64>> {
        let column = |j| (0..rows).map(|i| self.element.read(self.at(i, j))).collect();
        (0..columns).map(column).collect()
    }
}

impl Locked {
    fn gemm(
        &mut self,
        handle: Handle,
        sizes: [i32; 3],
        factors: [f64; 2],
        all: [Matrix; 3],
    ) -> Result {
        let Settings { stream, workspace } = *self.blas.handles.get(handle)?;
        require(sizes.iter().all(|&size| size >= 0), INVALID_VALUE)?;
        let ([m, n, k], [alpha, beta], [a, b, c]) = (sizes.map(|size| size as usize), factors, all);
        for (matrix, rows, columns) in [(a, m, k), (b, k, n), (c, m, n)] {
            let inner = if matrix.is_transposed { columns } else { rows };
            require(matrix.stride >= inner.max(1) as i32, INVALID_VALUE)?;
        }
        let (own_stream, context) = self.resolve(stream).or(Err(EXECUTION_FAILED))?;
        // Under capture the default pool allocates in stream order, which needs memory pools.
        let is_captured = self.tips(own_stream).or(Err(EXECUTION_FAILED))?.is_some();
        require(workspace.is_some() || !is_captured || self.machine.has_pools, ALLOC_FAILED)?;
        if is_captured && workspace.is_none() {
            self.capture(own_stream, None).or(Err(EXECUTION_FAILED))?;
        }
        if self.blas.loaded.insert((context, c.element)) {
            self.load_kernels(context).or(Err(EXECUTION_FAILED))?;
        }
        let workspace = workspace.unwrap_or(0);
        let run = move || unsafe {
            if workspace != 0 && !BUSY.lock().unwrap().insert(workspace) {
                violation("two products are running in one workspace".to_owned());
            }
            let a = a.columns(m, k);
            for (j, weights) in b.columns(k, n).into_iter().enumerate() {
                let mut sums = vec![0.0; m];
                for (column, weight) in a.iter().zip(weights) {
                    sums.iter_mut().zip(column).for_each(|(sum, value)| *sum += value * weight);
                }
                for (i, sum) in sums.into_iter().enumerate() {
                    let old = if beta == 0.0 { 0.0 } else { beta * c.element.read(c.at(i, j)) };
                    c.element.write(c.at(i, j), alpha * sum + old);
                }
            }
            BUSY.lock().unwrap().remove(&workspace);
            Ok(())
        };
        let op = Op::run(&[a.address, b.address, c.address, workspace], run);
        self.launch(stream, &[op]).or(Err(EXECUTION_FAILED))
    }

    /// They are unloaded at exit, which waits for the device too.
    fn load_kernels(&mut self, context: Handle) -> Result {
        unsafe { atexit(refuse_held_streams) };
        self.stall_everyone(context)
    }
}

export! {
    fn cublasGetProperty(world, property: u32, out: *mut i32) {
        let release = world.machine.toolkit() as i32;
        *out = [release / 1000, release % 1000 / 10, 0][property as usize];
    }

    fn cublasCreate_v2(world, out: *mut Handle) {
        let (machine, context) = (world.machine, world.current().or(Err(NOT_INITIALIZED))?);
        world.check_capture_mode().or(Err(NOT_INITIALIZED))?;
        require(machine.toolkit() / 1000 <= machine.driver / 1000, NOT_INITIALIZED)?;
        require(machine.architecture >= architectures(machine.toolkit())[0], ARCH_MISMATCH)?;
        world.load_kernels(context).or(Err(NOT_INITIALIZED))?;
        *out = world.blas.handles.add(Settings::default());
    }

    fn cublasDestroy_v2(world, handle: Handle) {
        world.blas.handles.remove(handle)?;
        let _ = world.current().and_then(|context| world.drain(context));
    }

    fn cublasSetStream_v2(world, handle: Handle, stream: Handle) {
        *world.blas.handles.get(handle)? = Settings { stream, workspace: None };
    }

    fn cublasSetMathMode(world, handle: Handle, mode: u32) {
        world.blas.handles.get(handle)?;
        require(mode & !16 <= 3, INVALID_VALUE)?;
    }

    fn cublasSetWorkspace_v2(world, handle: Handle, address: usize, bytes: usize) {
        let fits = bytes == 0 || world.heap.holds(address, bytes);
        require(fits && address.is_multiple_of(256), INVALID_VALUE)?;
        world.blas.handles.get(handle)?.workspace = Some(if bytes == 0 { 0 } else { address });
    }

    fn cublasSgemm_v2(
        world,
        handle: Handle,
        op_a: u32, op_b: u32,
        m: i32, n: i32, k: i32,
        alpha: *const f32,
        a: usize, lda: i32,
        b: usize, ldb: i32,
        beta: *const f32,
        c: usize, ldc: i32,
    ) {
        let all = [(a, lda, op_a), (b, ldb, op_b), (c, ldc, 0)];
        let all = all.map(|(address, stride, op)| Matrix::new(address, Type::F32, stride, op));
        world.gemm(handle, [m, n, k], [*alpha, *beta].map(f64::from), all)?;
    }

    fn cublasGemmEx(
        world,
        handle: Handle,
        op_a: u32, op_b: u32,
        m: i32, n: i32, k: i32,
        alpha: usize,
        a: usize, type_a: u32, lda: i32,
        b: usize, type_b: u32, ldb: i32,
        beta: usize,
        c: usize, type_c: u32, ldc: i32,
        compute: u32,
        _algorithm: i32,
    ) {
        let factor = Type::of_compute(compute)?;
        let all = [
            Matrix::new(a, Type::of_data(type_a)?, lda, op_a),
            Matrix::new(b, Type::of_data(type_b)?, ldb, op_b),
            Matrix::new(c, Type::of_data(type_c)?, ldc, 0),
        ];
        world.gemm(handle, [m, n, k], [factor.read(alpha), factor.read(beta)], all)?;
    }

    fn cublasGemmStridedBatchedEx(
        world,
        handle: Handle,
        op_a: u32, op_b: u32,
        m: i32, n: i32, k: i32,
        alpha: usize,
        a: usize, type_a: u32, lda: i32, stride_a: usize,
        b: usize, type_b: u32, ldb: i32, stride_b: usize,
        beta: usize,
        c: usize, type_c: u32, ldc: i32, stride_c: usize,
        count: i32,
        compute: u32,
        _algorithm: i32,
    ) {
        let factor = Type::of_compute(compute)?;
        for index in 0..usize::try_from(count).or(Err(INVALID_VALUE))? {
            let nth = |first: usize, code, leading, stride: usize, op| {
                let element = Type::of_data(code)?;
                Result::Ok(Matrix::new(first + index * stride * element.size(), element, leading, op))
            };
            let all = [
                nth(a, type_a, lda, stride_a, op_a)?,
                nth(b, type_b, ldb, stride_b, op_b)?,
                nth(c, type_c, ldc, stride_c, 0)?,
            ];
            world.gemm(handle, [m, n, k], [factor.read(alpha), factor.read(beta)], all)?;
        }
    }
}
