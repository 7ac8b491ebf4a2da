//! Matrices in device memory, and their product. All sums are made in `f64`.

use std::ops::Range;

use half::{bf16, f16};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Type {
    F32,
    F64,
    F16,
    Bf16,
}

impl Type {
    pub fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    pub unsafe fn read(self, at: usize) -> f64 {
        match self {
            Self::F32 => (at as *const f32).read_unaligned().into(),
            Self::F64 => (at as *const f64).read_unaligned(),
            Self::F16 => (at as *const f16).read_unaligned().into(),
            Self::Bf16 => (at as *const bf16).read_unaligned().into(),
        }
    }

    pub unsafe fn write(self, at: usize, value: f64) {
        match self {
            Self::F32 => (at as *mut f32).write_unaligned(value as f32),
            Self::F64 => (at as *mut f64).write_unaligned(value),
            Self::F16 => (at as *mut f16).write_unaligned(f16::from_f64(value)),
            Self::Bf16 => (at as *mut bf16).write_unaligned(bf16::from_f64(value)),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: usize,
    pub element: Type,
    /// The numbers of rows and of columns.
    pub sizes: [usize; 2],
    /// The distances, in elements, to the next row and to the next column.
    pub strides: [isize; 2],
}

impl Matrix {
    /// Returns a column of `len` elements. As in BLAS, a negative `step` starts at the far end.
    pub fn vector(address: usize, element: Type, len: usize, step: isize) -> Self {
        let last = len.saturating_sub(1) * step.unsigned_abs() * element.size();
        let address = if step < 0 { address.wrapping_add(last) } else { address };
        Self { address, element, sizes: [len, 1], strides: [step, 0] }
    }

    pub fn transposed(self) -> Self {
        let ([rows, columns], [down, across]) = (self.sizes, self.strides);
        Self { sizes: [columns, rows], strides: [across, down], ..self }
    }

    /// Returns the matrix that is this many elements further on.
    pub fn offset(self, elements: isize) -> Self {
        let bytes = elements.wrapping_mul(self.element.size() as isize);
        Self { address: self.address.wrapping_add_signed(bytes), ..self }
    }

    fn at(self, row: usize, column: usize) -> usize {
        self.offset(row as isize * self.strides[0] + column as isize * self.strides[1]).address
    }

    /// Returns the addresses of the elements, in runs.
    pub fn ranges(self) -> Vec<Range<usize>> {
        let matrix = if self.strides[0] == 1 { self } else { self.transposed() };
        let [rows, columns] = matrix.sizes;
        let run = if matrix.strides[0] == 1 { rows.max(1) } else { 1 };
        let column = |column| (0..rows).step_by(run).map(move |row| matrix.at(row, column));
        let starts = (0..columns).flat_map(column);
        starts.map(|start| start..start.saturating_add(run * self.element.size())).collect()
    }

    pub unsafe fn column(self, column: usize) -> Vec<f64> {
        (0..self.sizes[0]).map(|row| self.element.read(self.at(row, column))).collect()
    }
}

/// Sets `c` to `alpha * a * b + beta * c`. As in BLAS, `c` is not read if `beta` is 0.
pub unsafe fn multiply([a, b, c]: [Matrix; 3], [alpha, beta]: [f64; 2]) {
    let columns_of_a = Vec::from_iter((0..a.sizes[1]).map(|column| a.column(column)));
    for column in 0..c.sizes[1] {
        let mut sums = vec![0.0; c.sizes[0]];
        for (values, weight) in columns_of_a.iter().zip(b.column(column)) {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * weight);
        }
        for (row, sum) in sums.into_iter().enumerate() {
            let at = c.at(row, column);
            let old = if beta == 0.0 { 0.0 } else { beta * c.element.read(at) };
            c.element.write(at, alpha * sum + old);
        }
    }
}
