//! What a server does with requests that its own client would never send.

use bytes::{Buf, BufMut, Bytes};
use gpu_futures::remote::Server;
use gpu_futures::{Buffer, Device};
use prost::Message;
use prost::encoding::{DecodeContext, WireType};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tonic::Code;

use crate::fixtures::{MIB, Raw, ServerGate, connect, cpu, until_empty, with_timeout};
use crate::wire::{self, Action, Batch, Command, Opcode, Operand, Outcome, Region, Upload, Value};

const BOOL: u32 = 0;
const U8: u32 = 2;
const I32: u32 = 5;
const F32: u32 = 11;

/// A structure's code is this times its alignment, plus its size.
const STRUCTURE: u32 = 1 << 24;

fn command(id: u32, action: Action) -> Command {
    Command { id, action: Some(action) }
}

/// Stream 0 and allocation 0, of 4 KiB, and then `rest`.
fn opening(rest: impl IntoIterator<Item = Command>) -> Batch {
    let first = [command(0, Action::Open(false)), command(0, Action::Alloc(4096))];
    Batch { commands: first.into_iter().chain(rest).collect() }
}

fn region(offset: u64, len: u64, element: u32) -> Region {
    Region { memory: 0, offset, len, element }
}

fn scalar(element: u32, bits: u64) -> Value {
    Value::Scalar(wire::Scalar { element, bits })
}

fn work(opcode: Opcode, operands: impl IntoIterator<Item = Value>, numbers: &[u64]) -> Action {
    let operands = operands.into_iter().map(|value| Operand { value: Some(value) }).collect();
    Action::Work(wire::Work { opcode: opcode.into(), operands, numbers: numbers.to_vec() })
}

/// The numbers of one plain matrix product.
fn product(rows: u64, inner: u64, columns: u64) -> Vec<u64> {
    let layouts = [columns, inner, columns].map(|leading| [0, leading, 0]);
    [&[rows, inner, columns, 1f64.to_bits(), 0, 1], layouts.as_flattened()].concat()
}

fn upload(offset: u64, len: usize) -> Action {
    Action::Upload(Upload { memory: 0, offset, data: vec![0xee; len].into() })
}

#[tokio::test]
async fn each_bad_request_ends_the_connection_and_is_named() {
    use Value::{Read, Write};

    let builder = ServerGate::server(&cpu()).await.1.memory_limit(MIB).stream_limit(1);
    let server = builder.start().await.unwrap();
    let fill = |to, value| work(Opcode::Fill, [Write(to), value], &[]);
    let (ints, floats) = (region(0, 4, I32), region(16, 4, F32));
    let overlapping = [Read(ints), Write(region(12, 4, I32)), scalar(I32, 1)];
    let nan = scalar(F32, f32::NAN.to_bits().into());
    let matrices = [Write(floats), Read(region(32, 4, F32)), Read(region(32, 4, F32))];
    for (id, action, named) in [
        (0, Action::Alloc(1), "exists already"),
        (1, Action::Alloc(MIB as u64), "memory limit"),
        (1, Action::Alloc(u64::MAX), "memory limit"),
        (1, Action::Free(()), "no allocation 1"),
        (0, Action::Open(false), "exists already"),
        (1, Action::Open(false), "limit of 1"),
        (1, Action::Close(()), "no stream 1"),
        (1, Action::Timestamp(()), "no stream 1"),
        (0, upload(4095, 2), "outside"),
        (0, upload(u64::MAX, 2), "outside"),
        (0, upload(0, wire::CHUNK + 1), "a chunk has"),
        (0, Action::Download(region(0, 4097, U8)), "outside"),
        (0, Action::Download(region(0, 1 << 32, U8)), "a chunk has"),
        (0, Action::Download(Region { memory: 1, ..region(0, 1, U8) }), "no allocation 1"),
        (0, fill(region(0, 1 << 62, I32), scalar(I32, 0)), "outside"),
        (0, fill(region(2, 1, I32), scalar(I32, 0)), "not aligned"),
        (0, fill(region(0, 1, 13), scalar(U8, 0)), "no element type 13"),
        (0, fill(region(0, 1, BOOL), scalar(BOOL, 2)), "not a value of bool"),
        (0, fill(region(0, 1, U8), scalar(U8, 256)), "not a value of u8"),
        (0, fill(ints, scalar(U8, 0)), "must be i32"),
        (0, work(Opcode::Fill, [Read(ints), scalar(I32, 0)], &[]), "do not suit"),
        (0, work(Opcode::Copy, [Write(ints), Read(region(16, 5, I32))], &[]), "must have 4"),
        (0, work(Opcode::Normal, [Write(floats), nan.clone(), nan], &[0, 0]), "invalid"),
        (0, work(Opcode::Gemm, matrices.clone(), &product(2, 1 << 63, 2)), "dimension"),
        (0, work(Opcode::Gemm, matrices.clone(), &product(2, 3, 2)), "must have 6"),
        (0, work(Opcode::Gemm, matrices.clone(), &product(2, 0, 2)), "do not suit"),
        (0, work(Opcode::Gemm, matrices, &[2, 2, 2]), "do not suit"),
        (0, fill(region(0, 1, STRUCTURE + 4), scalar(STRUCTURE + 4, 0)), "cannot be a structure"),
        (0, fill(region(0, 1, STRUCTURE), scalar(U8, 0)), "no element type"),
        (0, fill(region(1, 2, STRUCTURE + 2048), scalar(U8, 0)), "outside"),
        (0, fill(region(2, 1, 4 * STRUCTURE + 8), scalar(U8, 0)), "not aligned"),
        (0, fill(region(0, 1, 4 * STRUCTURE + 6), scalar(U8, 0)), "no element type"),
        (1, Action::ClearFault(()), "no stream 1"),
        (0, work(Opcode::Launch, overlapping, &[2, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0]), "overlaps"),
        (0, work(Opcode::Launch, [], &[3, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0]), "no kernel 3"),
        (0, work(Opcode::Launch, [], &[0, 1 << 32, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0]), "shape"),
        (0, work(Opcode::Launch, vec![Read(ints); 257], &[]), "more than 256"),
        (0, work(Opcode::Launch, [], &[0, 1, 1, 1, 1, 1, 1, 0, 1]), "shape"),
        (0, work(Opcode::Launch, [], &[0, 1, 1, 1, 1, 1, 1, 0, 2, 0, 0, 0]), "shape"),
        (0, work(Opcode::Fill, [Value::Null(()), Value::Null(())], &[]), "do not suit"),
    ] {
        let raw = Raw::connect(server.address(), wire::VERSION).await.unwrap();
        raw.requests.unbounded_send(opening([command(id, action)])).unwrap();
        let status = raw.end().await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument, "{named}: {status}");
        assert!(status.message().contains(named), "{named}: {status}");
        until_empty(&server).await;
    }

    let raw = Raw::connect(server.address(), wire::VERSION).await.unwrap();
    raw.requests.unbounded_send(opening([command(0, upload(0, wire::MAX_MESSAGE))])).unwrap();
    assert_eq!(raw.end().await.unwrap_err().code(), Code::OutOfRange);
}

#[tokio::test]
async fn a_client_sees_neither_live_nor_stale_memory_of_others() {
    let served = Device::open("cpu:5").unwrap();
    let server = Server::builder(&served).start().await.unwrap();
    let _guard = connect(&server).await.default_stream().enter();
    let live = Buffer::full(4096, 0xaau8).unwrap();
    assert_eq!(live.to_vec().await.unwrap(), [0xaa; 4096]);
    drop(served.default_stream().in_scope(|| Buffer::full(4096, 0xbbu8)).unwrap());
    served.completed().await.unwrap();

    // Its allocation has the same id as `live`, and gets the block that was just dropped.
    let reserved = served.memory_stats().reserved;
    let mut raw = Raw::connect(server.address(), wire::VERSION).await.unwrap();
    let steps = [Action::Download(region(0, 4096, U8)), upload(0, 4096)];
    raw.requests.unbounded_send(opening(steps.map(|step| command(0, step)))).unwrap();
    let mut next = async || raw.replies.message().await.unwrap().unwrap().report.unwrap();
    assert_eq!(next().await.outcome, Some(Outcome::Data(vec![0; 4096].into())));
    assert_eq!((next().await.passed, served.memory_stats().reserved), (2, reserved));
    assert_eq!(live.to_vec().await.unwrap(), [0xaa; 4096]);
}

#[tokio::test]
async fn a_client_that_ignores_its_limits_is_read_no_further() {
    let served = Device::open("cpu:6").unwrap();
    let (server_gate, builder) = ServerGate::server(&served).await;
    let server = builder.queue_limit(8).start().await.unwrap();
    let mut raw = Raw::connect(server.address(), wire::VERSION).await.unwrap();
    let wait = command(0, work(Opcode::Launch, [], &[0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0]));
    let flood = std::iter::repeat_n(command(0, upload(0, 4096)), 100);
    raw.requests.unbounded_send(opening([wait].into_iter().chain(flood))).unwrap();
    with_timeout(server_gate.entered.acquire()).await.unwrap().forget();
    crate::support::eventually("the queue is full", || served.pinned_stats().reserved >= 8 * 4096)
        .await;
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    assert_eq!(served.pinned_stats().reserved, 8 * 4096);
    server_gate.open();
    while raw.replies.message().await.unwrap().unwrap().report.unwrap().passed < 101 {}
}

/// Bytes that are sent as a message whether or not they are one.
#[derive(Debug)]
struct Verbatim(Bytes);

impl Message for Verbatim {
    fn encode_raw(&self, to: &mut impl BufMut) {
        to.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        _: u32,
        _: WireType,
        _: &mut impl Buf,
        _: DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        unreachable!("it is only sent")
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

/// Makes commands that are valid but for an occasional number, so that they reach deep.
struct Fuzzer(StdRng);

impl Fuzzer {
    fn number(&mut self, right: u64) -> u64 {
        let edges = [0, 1, 2, 13, 4095, 4096, 1 << 31, 1 << 32, 1 << 62, u64::MAX, self.0.random()];
        if self.0.random_ratio(1, 60) { *edges.choose(&mut self.0).unwrap() } else { right }
    }

    fn region(&mut self, offset: u64, len: u64, element: u32) -> Region {
        let [memory, offset, len, element] =
            [0, offset, len, element.into()].map(|right| self.number(right));
        Region { memory: memory as u32, offset, len, element: element as u32 }
    }

    fn command(&mut self) -> Command {
        let (any, float) = (self.0.random_range(1..13), self.0.random_range(9..13));
        let whole = self.0.random_range(1..9);
        let opcode = Opcode::try_from(self.0.random_range(1..12)).unwrap();
        let element = match opcode {
            Opcode::Uniform | Opcode::Normal | Opcode::Gemm | Opcode::Sum => float,
            Opcode::Integers => whole,
            Opcode::Launch => I32,
            _ => any,
        };
        let to = Value::Write(self.region(0, 16, element));
        let [a, b] = [1024, 2048].map(|offset| Value::Read(self.region(offset, 16, element)));
        let [low, high] = [1, 100].map(|bits| scalar(element, self.number(bits)));
        let (operands, numbers) = match opcode {
            Opcode::Fill => (vec![to, high], vec![]),
            Opcode::Copy => (vec![to, a], vec![]),
            Opcode::Launch => (vec![a, to, low], vec![2, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0]),
            Opcode::Add | Opcode::Multiply => (vec![to, a, b], vec![]),
            Opcode::Scale => (vec![to, a, high], vec![]),
            Opcode::Sum => (vec![Value::Write(self.region(0, 1, 12)), a], vec![]),
            Opcode::Gemm => (vec![to, a, b], product(4, 4, 4)),
            _ => (vec![to, low, high], vec![self.0.random(), u64::MAX]),
        };
        let numbers: Vec<_> = numbers.into_iter().map(|right| self.number(right)).collect();
        let action = match self.0.random_range(0..100) {
            0 => Action::Alloc(self.number(4096)),
            1 => Action::Free(()),
            2 => Action::Close(()),
            3..8 => Action::Timestamp(()),
            8..10 => Action::ClearFault(()),
            10..20 => Action::Download(self.region(0, 4096, U8)),
            20..30 => upload(self.number(0), self.number(4096).min(MIB as u64) as usize),
            _ => work(opcode, operands, &numbers),
        };
        command(self.number(0) as u32, action)
    }

    fn message(&mut self) -> Verbatim {
        let mut bytes =
            opening((0..12).map(|_| self.command()).collect::<Vec<_>>()).encode_to_vec();
        let at = self.0.random_range(0..bytes.len());
        match self.0.random_range(0..10) {
            0 => bytes.truncate(at),
            1 => bytes[at] = self.0.random(),
            2 => bytes[at..].fill_with(|| self.0.random()),
            3 if at % 4 == 0 => bytes.resize(wire::MAX_MESSAGE + 1 + at, 0),
            _ => {}
        }
        Verbatim(bytes.into())
    }
}

#[tokio::test]
async fn generated_requests_harm_no_one_else() {
    let served = Device::open("cpu:7").unwrap();
    let (server_gate, builder) = ServerGate::server(&served).await;
    server_gate.open();
    let server = builder.memory_limit(MIB).client_limit(1000).start().await.unwrap();
    let bystander = connect(&server).await;
    let kept = bystander.default_stream().in_scope(|| Buffer::full(4096, 0xaau8)).unwrap();

    let (mut fuzzer, mut accepted, mut refused) = (Fuzzer(StdRng::seed_from_u64(7)), 0, 0);
    for round in 0..600 {
        let raw = Raw::connect(server.address(), wire::VERSION).await.unwrap();
        raw.requests.unbounded_send(fuzzer.message()).unwrap();
        // Closing the stream waits for its work, and the empty command ends the connection.
        let last = vec![command(0, Action::Close(())), Command { id: 0, action: None }];
        let _ =
            raw.requests.unbounded_send(Verbatim(Batch { commands: last }.encode_to_vec().into()));
        // A connection task that panicked would end without a status.
        let status = raw.end().await.expect_err(&format!("round {round}"));
        *if status.message().contains("is empty") { &mut accepted } else { &mut refused } += 1;
    }
    assert!(accepted > 30 && refused > 200, "{accepted} accepted, {refused} refused");

    assert_eq!(kept.to_vec().await.unwrap(), [0xaa; 4096]);
    drop((kept, bystander));
    until_empty(&server).await;
    assert_eq!(served.memory_stats().in_use, 0);
}
