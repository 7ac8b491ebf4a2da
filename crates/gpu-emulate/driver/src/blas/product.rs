//! cuBLAS's products of matrices and vectors, and its sum of magnitudes.

use std::ops::Range;

use super::matrix::{Matrix, Type, multiply};
use super::{ALLOC_FAILED, EXECUTION_FAILED, INVALID_VALUE, NOT_SUPPORTED};
use crate::code::{Result, require};
use crate::export::array;
use crate::report::{report_once, unsupported};
use crate::stream::op::{Op, footprint};
use crate::world::{Handle, Locked};

/// A batch is kept as a list of its products, so its length is limited.
const MOST_PRODUCTS: i32 = 1 << 22;

/// Returns the type for a `cudaDataType`.
fn data_type(code: u32) -> Result<Type> {
    match code {
        0 => Ok(Type::F32),
        1 => Ok(Type::F64),
        2 => Ok(Type::F16),
        14 => Ok(Type::Bf16),
        _ => {
            unsupported(format!("data type {code}"));
            Err(NOT_SUPPORTED)
        }
    }
}

/// Returns the type of `alpha` and `beta` for a `cublasComputeType_t`.
fn scalar_type(code: u32) -> Result<Type> {
    match code {
        64 | 65 => Ok(Type::F16),
        68 | 69 | 74 | 75 | 77 | 78 => Ok(Type::F32),
        70 | 71 => Ok(Type::F64),
        // Programs that were written for CUDA 10 pass a data type.
        _ => data_type(code),
    }
}

/// A matrix as cuBLAS is given it: its address, its type, its leading dimension, and its
/// `cublasOperation_t`.
type Operand = (usize, Type, i32, u32);

fn matrix(
    (address, element, leading, operation): Operand,
    rows: i32,
    columns: i32,
) -> Result<Matrix> {
    let stored = if operation == 0 { [rows, columns] } else { [columns, rows] };
    require(
        operation <= 2 && rows.min(columns) >= 0 && leading >= stored[0].max(1),
        INVALID_VALUE,
    )?;
    let matrix = Matrix {
        address,
        element,
        sizes: stored.map(|it| it as usize),
        strides: [1, leading as isize],
    };
    Ok(if operation == 0 { matrix } else { matrix.transposed() })
}

/// `c = alpha * a * b + beta * c`.
#[derive(Clone, Copy)]
struct Product {
    matrices: [Matrix; 3],
    /// The addresses of `alpha` and `beta`.
    scalars: [usize; 2],
    scalar_type: Type,
    /// Whether the matrices' addresses are those of pointers to the matrices, in device memory.
    is_indirect: bool,
}

impl Product {
    fn new(
        [a, b, c]: [Operand; 3],
        [m, n, k]: [i32; 3],
        scalars: [usize; 2],
        scalar_type: Type,
    ) -> Result<Self> {
        let matrices = [matrix(a, m, k)?, matrix(b, k, n)?, matrix(c, m, n)?];
        require(!scalars.contains(&0), INVALID_VALUE)?;
        Ok(Self { matrices, scalars, scalar_type, is_indirect: false })
    }

    /// Returns `count` products, whose matrices are `strides` elements apart.
    fn strided(self, strides: [i64; 3], count: i32) -> Result<Vec<Self>> {
        require(count >= 0, INVALID_VALUE)?;
        if count > MOST_PRODUCTS {
            unsupported(format!("more than {MOST_PRODUCTS} products at once"));
            return Err(NOT_SUPPORTED);
        }
        let nth = |index| {
            let matrices =
                std::array::from_fn(|it| self.matrices[it].offset(index * strides[it] as isize));
            Self { matrices, ..self }
        };
        Ok((0..count as isize).map(nth).collect())
    }

    /// Takes each matrix's address to be that of a list of pointers, and returns the products at
    /// `indices` of those lists.
    fn listed(self, indices: Range<usize>) -> impl Iterator<Item = Self> {
        indices.map(move |index| {
            let entry =
                |it: Matrix| Matrix { address: it.address + index * size_of::<usize>(), ..it };
            Self { matrices: self.matrices.map(entry), is_indirect: true, ..self }
        })
    }

    /// Returns the product of the matrices that an indirect product points to.
    unsafe fn followed(self) -> Self {
        let follow =
            |it: Matrix| Matrix { address: (it.address as *const usize).read_unaligned(), ..it };
        Self { matrices: self.matrices.map(follow), is_indirect: false, ..self }
    }

    unsafe fn read_scalars(&self) -> [f64; 2] {
        self.scalars.map(|address| self.scalar_type.read(address))
    }

    /// `scalars` is `None` if those are in device memory.
    unsafe fn run(
        &self,
        world: &mut Locked,
        stream: Handle,
        scalars: Option<[f64; 2]>,
        workspace: Option<Range<usize>>,
    ) -> Result {
        let mut matrices = self.matrices;
        if self.is_indirect {
            let entries =
                footprint(matrices.map(|it| it.address..it.address + size_of::<usize>()), None);
            matrices = world.access(stream, entries, || self.followed().matrices)?;
        }
        let on_device = footprint(self.scalars.map(|at| at..at + self.scalar_type.size()), None);
        let scalars = match scalars {
            Some(scalars) => scalars,
            None => world.access(stream, on_device, || self.read_scalars())?,
        };
        // As in BLAS, the factors are not read if they cannot affect the result.
        if scalars[0] == 0.0 || matrices[2].sizes.contains(&0) {
            (matrices[0].sizes[1], matrices[1].sizes[0]) = (0, 0);
        }
        let [a, b, c] = matrices.map(Matrix::ranges);
        let footprint = footprint(a.into_iter().chain(b), c.into_iter().chain(workspace));
        world.access(stream, footprint, || multiply(matrices, scalars))
    }
}

impl Locked {
    /// Queues `op`, which works on elements of `element`, on a handle's stream.
    fn launch_blas(&mut self, handle: Handle, element: Type, op: Op) -> Result {
        let settings = self.settings(handle)?.clone();
        let (stream, context) = self.resolve(settings.stream).or(Err(EXECUTION_FAILED))?;
        let is_captured = self.tips(stream).or(Err(EXECUTION_FAILED))?.is_some();
        if is_captured && settings.workspace.is_none() {
            // Under capture the default pool allocates in stream order, which needs memory pools.
            require(self.machine.has_pools, ALLOC_FAILED)?;
            self.capture(stream, None).or(Err(EXECUTION_FAILED))?;
        }
        if self.blas.loaded.insert((context, element)) {
            self.load_kernels(context).or(Err(EXECUTION_FAILED))?;
        }
        self.launch(settings.stream, &[op]).or(Err(EXECUTION_FAILED))
    }

    unsafe fn multiply(
        &mut self,
        handle: Handle,
        products: impl IntoIterator<Item = Product>,
    ) -> Result {
        let settings = self.settings(handle)?.clone();
        let scalars = |it: &Product| (!settings.has_device_pointers).then(|| it.read_scalars());
        let products = Vec::from_iter(products.into_iter().map(|it| (it, scalars(&it))));
        let Some(element) = products.first().map(|(it, _)| it.matrices[2].element) else {
            return Ok(());
        };
        let op = Op::run(move |world, stream| {
            let run = |(product, scalars): &(Product, _)| {
                product.run(world, stream, *scalars, settings.workspace.clone())
            };
            products.iter().try_for_each(run)
        });
        self.launch_blas(handle, element, op)
    }

    fn sum_magnitudes(&mut self, handle: Handle, x: Matrix, out: usize) -> Result {
        let settings = self.settings(handle)?.clone();
        require(out != 0, INVALID_VALUE)?;
        let result = settings.has_device_pointers.then(|| out..out + x.element.size());
        let sum = Op::access(footprint(x.ranges(), result), move || unsafe {
            x.element.write(out, x.column(0).into_iter().fold(0.0, |sum, it| sum + it.abs()));
        });
        self.launch_blas(handle, x.element, sum)?;
        if settings.has_device_pointers {
            Ok(())
        } else {
            self.synchronize(settings.stream).or(Err(EXECUTION_FAILED))
        }
    }
}

/// Exports the matrix products whose names give their type.
macro_rules! typed_products {
    ($($type:ident: $single:ident, $strided:ident;)*) => {$(export! {
        fn $single(
            world,
            handle: Handle,
            op_a: u32, op_b: u32,
            m: i32, n: i32, k: i32,
            alpha: usize,
            a: usize, lda: i32,
            b: usize, ldb: i32,
            beta: usize,
            c: usize, ldc: i32,
        ) {
            let all = [(a, Type::$type, lda, op_a), (b, Type::$type, ldb, op_b), (c, Type::$type, ldc, 0)];
            world.multiply(handle, [Product::new(all, [m, n, k], [alpha, beta], Type::$type)?])?;
        }

        fn $strided(
            world,
            handle: Handle,
            op_a: u32, op_b: u32,
            m: i32, n: i32, k: i32,
            alpha: usize,
            a: usize, lda: i32, stride_a: i64,
            b: usize, ldb: i32, stride_b: i64,
            beta: usize,
            c: usize, ldc: i32, stride_c: i64,
            count: i32,
        ) {
            let all = [(a, Type::$type, lda, op_a), (b, Type::$type, ldb, op_b), (c, Type::$type, ldc, 0)];
            let first = Product::new(all, [m, n, k], [alpha, beta], Type::$type)?;
            world.multiply(handle, first.strided([stride_a, stride_b, stride_c], count)?)?;
        }
    })*};
}

typed_products! {
    F16: cublasHgemm, cublasHgemmStridedBatched;
    F32: cublasSgemm_v2, cublasSgemmStridedBatched;
    F64: cublasDgemm_v2, cublasDgemmStridedBatched;
}

/// Exports the functions of vectors, whose names give their type.
macro_rules! vector_functions {
    ($($type:ident: $gemv:ident, $asum:ident;)*) => {$(export! {
        fn $gemv(
            world,
            handle: Handle,
            op: u32,
            m: i32, n: i32,
            alpha: usize,
            a: usize, lda: i32,
            x: usize, step_x: i32,
            beta: usize,
            y: usize, step_y: i32,
        ) {
            require(step_x != 0 && step_y != 0 && alpha != 0 && beta != 0, INVALID_VALUE)?;
            let (rows, columns) = if op == 0 { (m, n) } else { (n, m) };
            let a = matrix((a, Type::$type, lda, op), rows, columns)?;
            if m == 0 || n == 0 {
                return Ok(());
            }
            let x = Matrix::vector(x, Type::$type, columns as usize, step_x as isize);
            let y = Matrix::vector(y, Type::$type, rows as usize, step_y as isize);
            let (matrices, scalars) = ([a, x, y], [alpha, beta]);
            world.multiply(handle, [Product { matrices, scalars, scalar_type: Type::$type, is_indirect: false }])?;
        }

        fn $asum(world, handle: Handle, len: i32, x: usize, step: i32, out: usize) {
            let len = if step > 0 { len.max(0) as usize } else { 0 };
            world.sum_magnitudes(handle, Matrix::vector(x, Type::$type, len, step as isize), out)?;
        }
    })*};
}

vector_functions! {
    F32: cublasSgemv_v2, cublasSasum_v2;
    F64: cublasDgemv_v2, cublasDasum_v2;
}

export! {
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
        let all = [
            (a, data_type(type_a)?, lda, op_a),
            (b, data_type(type_b)?, ldb, op_b),
            (c, data_type(type_c)?, ldc, 0),
        ];
        world.multiply(handle, [Product::new(all, [m, n, k], [alpha, beta], scalar_type(compute)?)?])?;
    }

    fn cublasGemmStridedBatchedEx(
        world,
        handle: Handle,
        op_a: u32, op_b: u32,
        m: i32, n: i32, k: i32,
        alpha: usize,
        a: usize, type_a: u32, lda: i32, stride_a: i64,
        b: usize, type_b: u32, ldb: i32, stride_b: i64,
        beta: usize,
        c: usize, type_c: u32, ldc: i32, stride_c: i64,
        count: i32,
        compute: u32,
        _algorithm: i32,
    ) {
        let all = [
            (a, data_type(type_a)?, lda, op_a),
            (b, data_type(type_b)?, ldb, op_b),
            (c, data_type(type_c)?, ldc, 0),
        ];
        let first = Product::new(all, [m, n, k], [alpha, beta], scalar_type(compute)?)?;
        world.multiply(handle, first.strided([stride_a, stride_b, stride_c], count)?)?;
    }

    fn cublasGemmGroupedBatchedEx(
        world,
        handle: Handle,
        op_a: *const u32, op_b: *const u32,
        m: *const i32, n: *const i32, k: *const i32,
        alpha: usize,
        a: usize, type_a: u32, lda: *const i32,
        b: usize, type_b: u32, ldb: *const i32,
        beta: usize,
        c: usize, type_c: u32, ldc: *const i32,
        groups: i32,
        group_sizes: *const i32,
        compute: u32,
    ) {
        let (scalar_type, mut products) = (scalar_type(compute)?, Vec::new());
        let groups = usize::try_from(groups).or(Err(INVALID_VALUE))?;
        for (group, &size) in array(group_sizes, groups).iter().enumerate() {
            let all = [
                (a, data_type(type_a)?, *lda.add(group), *op_a.add(group)),
                (b, data_type(type_b)?, *ldb.add(group), *op_b.add(group)),
                (c, data_type(type_c)?, *ldc.add(group), 0),
            ];
            let sizes = [m, n, k].map(|sizes| *sizes.add(group));
            let scalars = [alpha, beta].map(|first| first + group * scalar_type.size());
            let end = products.len() + usize::try_from(size).or(Err(INVALID_VALUE))?;
            products.extend(Product::new(all, sizes, scalars, scalar_type)?.listed(products.len()..end));
        }
        if !products.is_empty() && [a, b, c].iter().all(|&list| list != 0 && world.heap.find(list).is_none()) {
            report_once(
                "cublasGemmGroupedBatchedEx was given lists of matrices in pageable host memory. \
                 They belong in device memory, and only some GPUs can read them where they are"
                    .to_owned(),
            );
            products.iter_mut().for_each(|product| *product = product.followed());
        }
        world.multiply(handle, products)?;
    }
}
