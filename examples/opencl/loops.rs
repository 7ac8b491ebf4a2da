//! OpenCL C for the loops of programs. This example has the four operators and sums, for floats.

use gpu_futures::backend::fused::{Binary, FusedLoop, Operation, Origin};
use gpu_futures::backend::{LoopGenerator, Source};
use gpu_futures::{ElementType, Error, Result};

use crate::device::OpenCl;

/// A fused multiplication and addition would round differently from the CPU device.
const PRELUDE: &str = "
#pragma OPENCL FP_CONTRACT OFF
double total(double own, local double* values) {
    barrier(CLK_LOCAL_MEM_FENCE);
    values[get_local_id(0)] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    double sum = 0;
    for (size_t i = 0; i < get_local_size(0); i++) sum += values[i];
    return sum;
}";

impl LoopGenerator for OpenCl {
    /// Step `v` becomes the variable `v{v}`. The steps name the arguments in the arguments' order.
    fn generate(&self, fused: &FusedLoop) -> Result<Source> {
        let [mut parameters, mut setup, mut body, mut totals] = [const { String::new() }; 4];
        for (v, step) in fused.steps.iter().enumerate() {
            let (ty, bits) = match step.element {
                ElementType::F32 => ("float", "U"),
                ElementType::F64 => ("double", "UL"),
                other => return Err(Error::unsupported(format!("{other} in a program"))),
            };
            let value = match step.origin {
                Origin::Load(a) => {
                    parameters += &format!("global const {ty}* a{a}, ");
                    format!("a{a}[i]")
                }
                Origin::Broadcast(a) => {
                    parameters += &format!("global const {ty}* a{a}, ");
                    format!("*a{a}")
                }
                Origin::Parameter(a) => {
                    parameters += &format!("{ty} a{a}, ");
                    format!("a{a}")
                }
                Origin::Constant(value) => {
                    let digits = value.bytes().iter().rev().map(|byte| format!("{byte:02x}"));
                    format!("as_{ty}(0x{}{bits})", String::from_iter(digits))
                }
                Origin::Operation(Operation::Binary(op, [a, b])) => {
                    format!("v{a} {} v{b}", operator(op)?)
                }
                Origin::Operation(Operation::Sum(a)) => format!("v{a}"),
                other => return Err(Error::unsupported(format!("{other:?} in a program"))),
            };
            parameters.extend(step.store.map(|a| format!("global {ty}* a{a}, ")));
            match step.store {
                Some(a) if step.is_sum() => {
                    setup += &format!("double v{v} = 0;\n");
                    body += &format!("v{v} += {value};\n");
                    totals += &format!("v{v} = total(v{v}, values);\n");
                    totals += &format!("if (get_local_id(0) == 0) a{a}[get_group_id(0)] = v{v};\n");
                }
                Some(a) => body += &format!("{ty} v{v} = a{a}[i] = {value};\n"),
                None => body += &format!("{ty} v{v} = {value};\n"),
            }
        }
        let (name, block) = (FusedLoop::NAME, FusedLoop::BLOCK);
        let mut source = Source::default();
        source.text = format!(
            "{PRELUDE}
            kernel void {name}({parameters}ulong len) {{
                local double values[{block}];
                {setup}
                for (ulong i = get_global_id(0); i < len; i += get_global_size(0)) {{ {body} }}
                {totals}
            }}"
        );
        Ok(source)
    }
}

fn operator(op: Binary) -> Result<char> {
    match op {
        Binary::Add => Ok('+'),
        Binary::Sub => Ok('-'),
        Binary::Mul => Ok('*'),
        Binary::Div => Ok('/'),
        other => Err(Error::unsupported(format!("{other:?} in a program"))),
    }
}
