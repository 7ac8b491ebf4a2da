//! Generates CUDA C for a fused loop. The source is built only from numbers and fixed text, never
//! from a user's text.

use crate::backend::ElementType::{self, *};
use crate::backend::Scalar;
use crate::backend::fused::{Binary, FusedLoop, Operation, Origin, Step, Unary};

const PRELUDE: &str = include_str!("prelude.cuh");
const TOTAL: &str = include_str!("total.cuh");

/// The pieces of a kernel. Step `i` is the variable `vi`, and argument `i` is `ai`.
#[derive(Default)]
struct Parts {
    parameters: String,
    /// The statements before the loops.
    setup: String,
    /// The arrays that the loops iterate over, each as its argument index, its step index, its
    /// type, and whether it is written.
    arrays: Vec<(usize, usize, &'static str, bool)>,
    /// The statements that process one element.
    body: String,
    /// The statements after the loops, which store the sums.
    totals: String,
}

impl Parts {
    fn add(&mut self, fused: &FusedLoop, v: usize, step: &Step) {
        let ty = type_name(step.element);
        match step.origin {
            Origin::Load(a) => {
                self.parameters += &format!("const {ty}* __restrict__ a{a}, ");
                self.arrays.push((a, v, ty, false));
            }
            Origin::Broadcast(a) => {
                self.parameters += &format!("const {ty}* __restrict__ a{a}, ");
                self.setup += &format!("    const {ty} v{v} = *a{a};\n");
            }
            Origin::Parameter(_) => self.parameters += &format!("{ty} v{v}, "),
            Origin::Constant(value) => {
                self.setup += &format!("    const {ty} v{v} = {};\n", literal(value));
            }
            Origin::Operation(operation) => {
                let value = expression(fused, operation, step.element);
                if let Some(a) = step.store {
                    self.parameters += &format!("{ty}* __restrict__ a{a}, ");
                }
                match (step.store, step.is_sum()) {
                    (Some(a), true) => {
                        // An integer sum is unsigned, so that it wraps on overflow.
                        let wide = if step.element.is_float() { "double" } else { "u64" };
                        self.setup += &format!("    {wide} v{v} = 0;\n");
                        self.body += &format!("        v{v} += ({wide}){value};\n");
                        self.totals += &format!("    total(v{v}, a{a} + blockIdx.x);\n");
                    }
                    (Some(a), false) => {
                        self.arrays.push((a, v, ty, true));
                        self.body += &format!("        const {ty} v{v} = {value};\n");
                        self.body += &format!("        out{v} = v{v};\n");
                    }
                    (None, _) => self.body += &format!("        const {ty} v{v} = {value};\n"),
                }
            }
        }
    }
}

pub(crate) fn source(fused: &FusedLoop) -> String {
    let mut parts = Parts::default();
    fused.steps.iter().enumerate().for_each(|(v, step)| parts.add(fused, v, step));
    let Parts { parameters, setup, arrays, body, totals } = parts;

    let mut inputs = Vec::new();
    let mut packed = Vec::new();
    let mut single = Vec::new();
    let mut aligned = String::new();
    let mut loads = String::new();
    let mut stores = String::new();
    for (a, v, ty, is_written) in arrays {
        if is_written {
            inputs.push(format!("{ty}& out{v}"));
            loads += &format!("        Pack<{ty}> p{a};\n");
            stores += &format!("        ((Pack<{ty}>*)a{a})[i] = p{a};\n");
        } else {
            inputs.push(format!("{ty} v{v}"));
            loads += &format!("        const Pack<{ty}> p{a} = ((const Pack<{ty}>*)a{a})[i];\n");
        }
        aligned += &format!(" && is_aligned(a{a})");
        packed.push(format!("p{a}.at[k]"));
        single.push(format!("a{a}[i]"));
    }
    let [inputs, packed, single] = [inputs, packed, single].map(|list| list.join(", "));
    let total = if totals.is_empty() { "" } else { TOTAL };
    let name = FusedLoop::NAME;
    let pack = FusedLoop::PACK;
    let block = FusedLoop::BLOCK;
    format!(
        r#"#define PACK {pack}
#define BLOCK {block}
{PRELUDE}
{total}
extern "C" __global__ void __launch_bounds__(BLOCK) {name}({parameters}u64 n) {{
{setup}    auto element = [&]({inputs}) {{
{body}    }};
    const u64 first = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    const u64 stride = (u64)gridDim.x * blockDim.x;
    const u64 packs = true{aligned} ? n / PACK : 0;
    for (u64 i = first; i < packs; i += stride) {{
{loads}#pragma unroll
        for (int k = 0; k < PACK; k++) element({packed});
{stores}    }}
    for (u64 i = packs * PACK + first; i < n; i += stride) element({single});
{totals}}}
"#
    )
}

fn type_name(element: ElementType) -> &'static str {
    match element {
        I32 => "int",
        I64 => "i64",
        F32 => "float",
        F64 => "double",
        _ => "u8",
    }
}

fn literal(value: Scalar) -> String {
    let ty = type_name(value.element());
    // Every `f32` is an `f64`, and Rust prints digits that read back exactly.
    match value.get::<f32>().map(f64::from).or(value.get()) {
        Some(x) if x.is_finite() => format!("({ty}){x:e}"),
        Some(x) => format!("({ty})({:.1} / 0.0)", if x.is_nan() { 0.0 } else { x.signum() }),
        None => {
            let bits = value.bytes().iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
            format!("({ty}){bits:#x}ull")
        }
    }
}

fn expression(fused: &FusedLoop, operation: Operation, to: ElementType) -> String {
    let from = fused.steps[operation.operands()[0]].element;
    let ty = type_name(to);
    let is_float = from.is_float();
    let f = if from == F32 { "f" } else { "" };
    let infix = |sign, a, b| {
        if is_float {
            format!("v{a} {sign} v{b}")
        } else {
            format!("({ty})((u64)v{a} {sign} (u64)v{b})")
        }
    };
    match operation {
        Operation::Unary(op, a) => match op {
            Unary::Cast if to == Bool || from == Bool => format!("({ty})(v{a} != 0)"),
            Unary::Cast if is_float && !to.is_float() => format!("saturated<{ty}>(v{a})"),
            Unary::Cast => format!("({ty})v{a}"),
            Unary::Neg if is_float => format!("-v{a}"),
            Unary::Neg => format!("negated(v{a})"),
            Unary::Abs if is_float => format!("fabs{f}(v{a})"),
            Unary::Abs => format!("v{a} < 0 ? negated(v{a}) : v{a}"),
            Unary::Exp => format!("exp{f}(v{a})"),
            Unary::Log => format!("log{f}(v{a})"),
            Unary::Sqrt => format!("sqrt{f}(v{a})"),
            Unary::Tanh => format!("tanh{f}(v{a})"),
        },
        Operation::Binary(op, [a, b]) => match op {
            Binary::Add => infix('+', a, b),
            Binary::Sub => infix('-', a, b),
            Binary::Mul => infix('*', a, b),
            Binary::Div if is_float => infix('/', a, b),
            Binary::Div => format!("quotient(v{a}, v{b})"),
            Binary::Min if is_float => format!("fmin{f}(v{a}, v{b})"),
            Binary::Min => format!("v{a} < v{b} ? v{a} : v{b}"),
            Binary::Max if is_float => format!("fmax{f}(v{a}, v{b})"),
            Binary::Max => format!("v{a} < v{b} ? v{b} : v{a}"),
            Binary::Less => format!("v{a} < v{b}"),
            Binary::LessOrEqual => format!("v{a} <= v{b}"),
            Binary::Equal => format!("v{a} == v{b}"),
        },
        Operation::Select([c, a, b]) if to == Bool => format!("(v{c} ? v{a} : v{b}) != 0"),
        Operation::Select([c, a, b]) => format!("v{c} ? v{a} : v{b}"),
        Operation::Sum(a) => format!("v{a}"),
    }
}
