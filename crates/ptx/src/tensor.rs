//! The instructions of tensor cores, and how a warp's registers hold a matrix.

use super::code::Access;
use super::float::Rounding;
use super::lanes::WARP;
use super::types::Type;

/// An operation that all 32 lanes of a warp execute together.
pub(crate) enum Tensor {
    /// `mma` and `wmma.mma`. The inputs are the registers of A, B and C.
    Product(Product),
    /// `wmma.load`. The inputs are the address and the stride.
    Load(Strided),
    /// `wmma.store`. The inputs are the address, the stride and the fragment's registers.
    Store(Strided),
    /// `ldmatrix`, which has an output for each [tile](Fragment::TILE). The input is a row's address.
    LoadTiles(Rows),
    /// `stmatrix`. The inputs are a row's address, and a register for each tile.
    StoreTiles(Rows),
    /// `movmatrix`.
    Transpose,
}

impl Tensor {
    pub(crate) fn accesses_memory(&self) -> bool {
        !matches!(self, Self::Product(_) | Self::Transpose)
    }

    /// How many of the first inputs determine addresses.
    pub(crate) fn address_inputs(&self) -> usize {
        match self {
            Self::Load(_) | Self::Store(_) => 2,
            Self::LoadTiles(_) | Self::StoreTiles(_) => 1,
            Self::Product(_) | Self::Transpose => 0,
        }
    }
}

/// D = A B + C.
pub(crate) struct Product {
    pub(crate) a: Fragment,
    /// This describes the transpose of B, which a warp holds as it does A.
    pub(crate) b: Fragment,
    pub(crate) c: Fragment,
    pub(crate) d: Fragment,
    /// Only a product of `f64` has a choice of rounding.
    pub(crate) rounding: Rounding,
    /// Whether integer sums saturate instead of wrapping.
    pub(crate) saturates: bool,
}

/// A matrix in memory, whose rows or columns are a stride apart.
pub(crate) struct Strided {
    pub(crate) fragment: Fragment,
    /// This is the access of one element.
    pub(crate) access: Access,
    /// Whether the elements of each of the fragment's rows are adjacent.
    pub(crate) is_by_rows: bool,
}

/// Tiles in shared memory. Each lane gives the address of one row, starting with those of the first tile.
pub(crate) struct Rows {
    /// This is the access of one row.
    pub(crate) access: Access,
    pub(crate) is_transposed: bool,
}

/// How the lanes of a warp hold a matrix.
///
/// The matrix is cut into tiles of 8 rows, which are numbered downwards first. Four neighbouring lanes
/// share each row of a tile, and each of them has a run of adjacent elements. A lane's elements are packed
/// into its registers in the order of the tiles. PTX defines that for `mma`, and leaves it open for `wmma`.
#[derive(Clone, Copy)]
pub(crate) struct Fragment {
    pub(crate) element: Type,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    run: usize,
    /// If the registers have room for more elements than a lane has, the elements are repeated.
    pub(crate) registers: usize,
}

impl Fragment {
    /// The 8 by 8 elements of 16 bits that `ldmatrix` puts into one register.
    pub(crate) const TILE: Self =
        Self { element: Type { bits: 16, ..Type::U32 }, rows: 8, columns: 8, run: 2, registers: 1 };

    /// Describes A, or the transpose of B.
    pub(crate) fn factor(element: Type, rows: usize, columns: usize) -> Self {
        Self::new(element, rows, columns, per_register(element))
    }

    /// Describes C or D.
    pub(crate) fn accumulator(element: Type, rows: usize, columns: usize) -> Self {
        Self::new(element, rows, columns, 2)
    }

    fn new(element: Type, rows: usize, columns: usize, run: usize) -> Self {
        let registers = rows * columns / WARP / per_register(element);
        Self { element, rows, columns, run, registers }
    }

    pub(crate) fn per_register(&self) -> usize {
        per_register(self.element)
    }

    /// How many distinct elements each lane has.
    pub(crate) fn per_lane(&self) -> usize {
        self.rows * self.columns / WARP
    }

    /// Returns a function from a lane to the row and column of that lane's element number `slot`.
    pub(crate) fn positions(&self, slot: usize) -> impl Fn(usize) -> (usize, usize) + use<> {
        let run = self.run;
        let tile = slot % self.per_lane() / run;
        let tiles_down = self.rows / 8;
        let row = tile % tiles_down * 8;
        let column = tile / tiles_down * 4 * run + slot % run;
        move |lane| (row + lane / 4, column + lane % 4 * run)
    }
}

fn per_register(element: Type) -> usize {
    (32 / element.bits as usize).max(1)
}
