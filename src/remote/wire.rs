//! The messages and constants of the protocol.
//!
//! A connection is one gRPC call. The client sends [`Batch`]es, and the server answers with a
//! [`Welcome`] and then with [`Report`]s. The version and the token travel as headers, so that the
//! server can reject a peer before reading any message.

use bytes::Bytes;
use prost::{Enumeration, Message, Oneof};

pub const VERSION: u32 = 2;
pub const PATH: &str = "/gpu_futures.Remote/Attach";
pub const VERSION_HEADER: &str = "gpu-futures-version";
pub const TOKEN_HEADER: &str = "gpu-futures-token-bin";

/// The most bytes that one upload or download carries.
pub const CHUNK: usize = 256 << 10;
/// The most bytes that a stream's unreported uploads and downloads may total. With a larger window,
/// chunks arrive in bursts, and the allocator unmaps their buffers and page-faults them in again
/// for each burst.
pub const WINDOW: usize = 4 * CHUNK;
/// The largest message. A batch is sent once its size reaches [`CHUNK`].
pub const MAX_MESSAGE: usize = 2 * CHUNK + 1024;
/// Every allocation is smaller than this.
pub const MAX_ALLOCATION: u64 = 1 << 40;
/// The most operands of a launch. The server compares each pair of them for overlap.
pub const MAX_OPERANDS: usize = 256;

/// HTTP/2's window and largest frame. The defaults would throttle copies.
pub const HTTP_WINDOW: u32 = 8 << 20;
pub const HTTP_FRAME: u32 = MAX_MESSAGE as u32;

/// The bytes that an allocation counts against the memory limit. The minimum bounds the number of
/// allocations.
pub fn charge(bytes: u64) -> u64 {
    bytes.max(256)
}

#[derive(Clone, PartialEq, Message)]
pub struct Batch {
    #[prost(message, repeated, tag = "1")]
    pub commands: Vec<Command>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Command {
    /// The id of the allocation for `Alloc` and `Free`, and otherwise the id of the stream. The
    /// client picks both kinds of id.
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(oneof = "Action", tags = "2, 3, 4, 5, 6, 7, 8, 9, 10")]
    pub action: Option<Action>,
}

/// What a command does. `Work` and the variants after it are called steps. They run in order on a
/// stream, and a [`Report`] counts how many have passed.
#[derive(Clone, PartialEq, Oneof)]
pub enum Action {
    /// The size in bytes.
    #[prost(uint64, tag = "2")]
    Alloc(u64),
    #[prost(message, tag = "3")]
    Free(()),
    /// Whether the priority is high.
    #[prost(bool, tag = "4")]
    Open(bool),
    #[prost(message, tag = "5")]
    Close(()),
    #[prost(message, tag = "6")]
    Work(Work),
    #[prost(message, tag = "7")]
    Upload(Upload),
    #[prost(message, tag = "8")]
    Download(Region),
    #[prost(message, tag = "9")]
    Timestamp(()),
    /// Clears the stream's fault, so that its later steps run.
    #[prost(message, tag = "10")]
    ClearFault(()),
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Region {
    #[prost(uint32, tag = "1")]
    pub memory: u32,
    /// In bytes.
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    /// In elements.
    #[prost(uint64, tag = "3")]
    pub len: u64,
    #[prost(uint32, tag = "4")]
    pub element: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Upload {
    #[prost(uint32, tag = "1")]
    pub memory: u32,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(bytes = "bytes", tag = "3")]
    pub data: Bytes,
}

/// Built-in work has the same form as a launch, so that one piece of code checks all operands.
#[derive(Clone, PartialEq, Message)]
pub struct Work {
    #[prost(enumeration = "Opcode", tag = "1")]
    pub opcode: i32,
    #[prost(message, repeated, tag = "2")]
    pub operands: Vec<Operand>,
    /// Further parameters, which [`Opcode`] describes.
    #[prost(uint64, repeated, tag = "3")]
    pub numbers: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum Opcode {
    Unknown = 0,
    Fill = 1,
    Copy = 2,
    /// `numbers` holds the kernel's index in [`Welcome::kernels`], the grid, the block, the bytes
    /// of shared memory, 1 for a cooperative launch or else 0, and the cluster size or three zeros.
    Launch = 3,
    /// For the three random fills, `numbers` holds the seed and the position. Alternatively,
    /// `numbers` is empty and the last operand is a generator's state in device memory.
    Uniform = 4,
    Normal = 5,
    Integers = 6,
    Add = 7,
    Multiply = 8,
    Scale = 9,
    Sum = 10,
    /// `numbers` holds the rows, the inner dimension, the columns, the bits of alpha and of beta as
    /// `f64`, and the batch size. Three numbers follow for each operand: 1 if the operand is
    /// transposed or else 0, its leading dimension, and its batch stride.
    Gemm = 11,
}

#[derive(Clone, PartialEq, Message)]
pub struct Operand {
    #[prost(oneof = "Value", tags = "1, 2, 3, 4, 5")]
    pub value: Option<Value>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Value {
    #[prost(message, tag = "1")]
    Scalar(Scalar),
    #[prost(bytes = "vec", tag = "2")]
    Bytes(Vec<u8>),
    #[prost(message, tag = "3")]
    Read(Region),
    #[prost(message, tag = "4")]
    Write(Region),
    #[prost(message, tag = "5")]
    Null(()),
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Scalar {
    #[prost(uint32, tag = "1")]
    pub element: u32,
    #[prost(uint64, tag = "2")]
    pub bits: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Reply {
    #[prost(message, optional, boxed, tag = "1")]
    pub welcome: Option<Box<Welcome>>,
    #[prost(message, optional, tag = "2")]
    pub report: Option<Report>,
}

/// The server's first reply: the client's limits, and the kernels that the client may launch.
#[derive(Clone, PartialEq, Message)]
pub struct Welcome {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    /// In bytes.
    #[prost(uint64, tag = "2")]
    pub memory: u64,
    #[prost(uint32, tag = "3")]
    pub streams: u32,
    /// How many of a stream's steps may be unreported.
    #[prost(uint32, tag = "4")]
    pub steps: u32,
    #[prost(bool, tag = "5")]
    pub supports_timing: bool,
    #[prost(message, repeated, tag = "6")]
    pub kernels: Vec<Kernel>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Kernel {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Absent if the server does not know the kernel's parameters.
    #[prost(message, optional, tag = "2")]
    pub parameters: Option<Parameters>,
    /// Whether a launch may be cooperative.
    #[prost(bool, tag = "3")]
    pub cooperative: bool,
    /// The most blocks in a cluster, or 0 if there are no clusters.
    #[prost(uint32, tag = "4")]
    pub cluster_blocks: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Parameters {
    #[prost(uint32, repeated, tag = "1")]
    pub sizes: Vec<u32>,
}

/// Says that a stream's first `passed` steps have passed.
#[derive(Clone, PartialEq, Message)]
pub struct Report {
    #[prost(uint32, tag = "1")]
    pub stream: u32,
    #[prost(uint64, tag = "2")]
    pub passed: u64,
    /// The last step's outcome. The other steps since the previous report had no outcome.
    #[prost(oneof = "Outcome", tags = "3, 4, 5")]
    pub outcome: Option<Outcome>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Outcome {
    #[prost(bytes = "bytes", tag = "3")]
    Data(Bytes),
    /// Milliseconds since the connection's first timestamp.
    #[prost(double, tag = "4")]
    Time(f64),
    /// This step has failed, and the later ones are skipped until a `ClearFault`.
    #[prost(string, tag = "5")]
    Fault(String),
}
