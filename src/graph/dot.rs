//! Printing a graph in Graphviz's language.

use std::fmt;

use super::{Graph, GraphMemory};
use crate::backend::{LaunchConfig, MatMulShape, Work};

impl fmt::Display for Graph {
    /// Writes a Graphviz `digraph` that shows each node's kernel or operation, and the graph's
    /// memory.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GraphMemory { buffers, temporaries, pinned } = self.memory();
        let title = format!(
            "{}: {buffers} bytes of buffers, {temporaries} of temporaries, {pinned} pinned",
            self.device()
        );
        writeln!(f, "digraph {{\n  label={};\n  node [shape=box];", quoted(&title))?;
        let replay = &self.version().replay;
        for (index, (node, work)) in replay.nodes.iter().zip(replay.works()).enumerate() {
            writeln!(f, "  {index} [label={}];", quoted(&describe(&work)))?;
            node.after.iter().try_for_each(|earlier| writeln!(f, "  {earlier} -> {index};"))?;
        }
        f.write_str("}")
    }
}

fn describe(work: &Work<'_>) -> String {
    let size = match work {
        Work::Launch { config: LaunchConfig { grid, block, .. }, .. } => {
            format!("grid {grid:?}, block {block:?}")
        }
        Work::Fill { to, .. }
        | Work::Copy { to, .. }
        | Work::Random { to, .. }
        | Work::RandomFrom { to, .. }
        | Work::Binary { to, .. }
        | Work::Scale { to, .. } => format!("{} {}", to.len, to.element),
        Work::Gemm { gemm, .. } => dimensions(&gemm.shape),
        _ => return work.name().to_owned(),
    };
    format!("{}\n{size}", work.name())
}

fn dimensions(MatMulShape { rows, inner, columns }: &MatMulShape) -> String {
    format!("{rows} x {inner} x {columns}")
}

/// Quotes and escapes `text`, since a kernel's or a device's name may contain any character. `&` is
/// escaped too, because Graphviz reads it as the start of an HTML entity.
fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', r#"\""#).replace('&', "&amp;");
    format!("\"{}\"", escaped.replace('\n', r"\n").replace(char::is_control, " "))
}
