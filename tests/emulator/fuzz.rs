//! Any PTX is refused with its line, or runs. None panics. `PROPTEST_CASES` sets the length.

use futures::executor::block_on;
use gpu_futures::{Buffer, Device, Error, Kernel};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::loading::SAMPLE;
use crate::support::{enter, ptx, shape};

/// Loads the kernel `sample`, and launches it with one buffer.
fn check(text: &str) -> Result<(), TestCaseError> {
    let device = Device::open("emulator:3").unwrap();
    device.set_instruction_budget(10_000).unwrap();
    let _guard = enter(&device);
    let outcome = block_on(async {
        let kernel = Kernel::builder("sample").ptx(text).load(&device).await?;
        // SAFETY: the emulator checks all that a launch promises.
        unsafe { kernel.launch(shape(2, 64), (&mut Buffer::<u64>::zeros(4)?,)) }?.await
    });
    match outcome {
        Ok(()) | Err(Error::EntryNotFound { .. }) => {}
        Err(Error::Arguments { .. } | Error::LaunchShape { .. }) => {}
        Err(Error::Compile { log, .. } | Error::Unsupported { what: log }) => {
            prop_assert!(log.contains(" of the PTX"), "{log}");
        }
        Err(Error::Fault { message }) => prop_assert!(!message.contains("panicked"), "{message}"),
        Err(other) => prop_assert!(false, "{other}"),
    }
    Ok(())
}

/// The words, numbers and signs of `text`, with the spaces between them.
fn pieces(text: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || "%_".contains(c);
    let runs = text.split_inclusive(move |c| !is_word(c));
    let split = runs
        .flat_map(|run| <[_; 2]>::from(run.split_at(run.trim_end_matches(|c| !is_word(c)).len())));
    split.filter(|piece| !piece.is_empty()).collect()
}

/// A change of one piece: to another of the sample, to a rare one, or to any text.
fn edit() -> impl Strategy<Value = (Index, String)> {
    const RARE: &str = "0 -1 255 4294967295 18446744073709551615 0x8000000000000000 1e999 pred b128 \
        u8 s8 s16 s64 f16 f16x2 bf16 f64 e4m3x2 tf32 v4 sat hi wide cas exch min dec rni approx arrive \
        red popc idx div rem bfe bfi prmt lop3 selp set cvta exit trap vote match redux vprintf _";
    let words = pieces(SAMPLE).into_iter().filter(|it| !it.trim().is_empty());
    let known = Vec::from_iter(words.chain(RARE.split_whitespace()).map(str::to_owned));
    let any_text = prop::collection::vec(any::<char>(), 0..3).prop_map(String::from_iter);
    (any::<Index>(), prop_oneof![9 => select(known), 1 => any_text])
}

fn word(words: &'static str) -> impl Strategy<Value = &'static str> {
    select(Vec::from_iter(words.split_whitespace()))
}

/// Instructions with the right number of operands. `T` stands for any type, `R` for any rounding,
/// `M` for any state space, `X` for any operand, and `A` for any address.
const FORMS: &str = "add.T d, X, X; sub.R.T d, X, X; add.sat.T d, X, X; mul.R.T d, X, X;
    mul.hi.T d, X, X; mul.wide.T d, X, X; mad.hi.sat.T d, X, X, X; mad.wide.T d, X, X, X;
    madc.hi.cc.T d, X, X, X; subc.cc.T d, X, X; mul24.hi.T d, X, X; mad24.lo.T d, X, X, X;
    div.T d, X, X; div.R.T d, X, X; rem.T d, X, X; abs.T d, X; neg.T d, X; min.T d, X, X;
    max.xorsign.abs.T d, X, X; sad.T d, X, X, X; dp4a.T.T d, X, X, X; dp2a.hi.T.T d, X, X, X;
    vabsdiff4.T.T.T d, X, X, X; fma.R.relu.T d, X, X, X; fma.R.ftz.T d, X, X, X; rcp.R.T d, X;
    sqrt.R.T d, X; ex2.approx.T d, X; rsqrt.approx.ftz.T d, X; testp.normal.T p, X; shl.T d, X, X;
    shr.T d, X, X; shf.l.clamp.T d, X, X, X; clz.T d, X; brev.T d, X; bfind.shiftamt.T d, X;
    bfe.T d, X, X, X; bfi.T d, X, X, X, X; bmsk.clamp.T d, X, X; szext.clamp.T d, X, X;
    fns.T d, X, X, X; prmt.T d, X, X, X; lop3.T d, X, X, X, X; cvt.T.T d, X; cvt.sat.T.T d, X;
    cvt.R.T.T d, X; cvt.R.satfinite.T.T d, X, X; cvt.Ri.T.T d, X; cvta.M.T d, X; cvta.to.M.T d, X;
    setp.ltu.T p|p, X, X; set.ge.or.T.T d, X, X, X; slct.T.T d, X, X, X; selp.T d, X, X, X;
    mov.T d, {X, X}; mov.T {d, d}, X; ld.T d, A; ld.M.T d, A; ld.M.v2.T {d, d}, A; st.T A, X;
    st.M.v4.T A, {X, X, X, X}; atom.M.add.T d, A, X; atom.inc.T d, A, X; atom.dec.T d, A, X;
    atom.cas.T d, A, X, X; red.max.T A, X; cp.async.ca.shared.global A, A, 8, X;
    shfl.sync.up.T d|p, X, X, X, X; redux.sync.add.T d, X, X; match.all.sync.T d|p, X, X;
    cvt.pack.sat.T.s32.b32 d, X, X, X; vshl.T.s32.u32.sat.clamp d.b1, X, X, X; vmad.T.s32.T.sat d, -d, X, X;
    mma.sync.aligned.m16n8k4.row.col.f32.T.T.f32 {d, d, d, d}, {X, X}, {X}, {d, d, d, d};
    mma.sync.aligned.m8n8k16.row.col.satfinite.s32.T.s8.s32 {d, d}, {X}, {X}, {X, X};
    wmma.load.c.sync.aligned.row.m8n8k4.T {d, d}, A, X; wmma.store.d.sync.aligned.col.m8n8k4.T A, {X, X}, X;
    ldmatrix.sync.aligned.m8n8.x2.trans.b16 {d, d}, A; stmatrix.sync.aligned.m8n8.x1.b16 A, {X};
    mbarrier.init.b64 A, X; mbarrier.arrive.expect_tx.b64 d, A, X; mbarrier.test_wait.b64 p, A, X;
    cp.async.bulk.global.shared::cta.bulk_group A, A, X;
    bar.sync X, X; bar.arrive X, X; barrier.red.popc.T d, X, X, X; call d, (d); @p exit";

/// One of [`FORMS`], with its capitals filled in.
fn instruction() -> impl Strategy<Value = String> {
    let choices = (
        word(
            "pred b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 s16x2 u8x2 f16 f16x2 bf16 bf16x2 \
              tf32 f32 f64 e4m3 e4m3x2 e5m2x2",
        ),
        word("rn rna rz rm rp"),
        word("global shared local param const"),
        word(
            "d p base tile depot table sample %tid.x %clock64 0 1 32 64 255 -1 0x7fffffff \
              0x80000000 0x7fffffffffffffff 0x8000000000000000 0x7ff0000000000000 0x7fefffffffffffff 1.5",
        ),
        word("[base] [base+1] [base+24] [d] [tile] [tile+-4] [depot+8] [table] [out] [0] [-1]"),
    );
    let forms = Vec::from_iter(FORMS.split(';'));
    (select(forms), vec(choices, 8)).prop_map(|(form, choices)| {
        let mut choices = choices.into_iter();
        let fill = |piece: &str| match piece.find(char::is_uppercase) {
            Some(at) => {
                let (ty, rounding, space, operand, address) = choices.next().unwrap();
                let index = "TRMXA".find(&piece[at..]).unwrap();
                [&piece[..at], [ty, rounding, space, operand, address][index]].concat()
            }
            None => piece.to_owned(),
        };
        form.split_inclusive(char::is_uppercase).map(fill).collect::<String>() + ";"
    })
}

proptest! {
    #[test]
    fn edited_text(edits in vec(edit(), 1..3)) {
        let mut pieces = pieces(SAMPLE);
        let is_word = |piece: &str| piece.ends_with(char::is_alphanumeric);
        for (at, new) in &edits {
            // A word for a word leaves more that parses.
            let fitting = (0..pieces.len()).filter(|&at| !is_word(new) || is_word(pieces[at]));
            let at = *at.get(&Vec::from_iter(fitting));
            pieces[at] = new;
        }
        check(&ptx(&pieces.concat()))?;
    }

    #[test]
    fn spliced_text(cuts in any::<[Index; 2]>(), middle in vec(any::<char>(), 0..4), ends: bool) {
        let text = ptx(SAMPLE);
        let [head, tail] = cuts.map(|cut| cut.index(text.len()));
        let tail = if ends { "" } else { &text[tail..] };
        check(&[&text[..head], &String::from_iter(middle), tail].concat())?;
    }

    #[test]
    fn instructions_of_any_type_and_operands(code in vec(instruction(), 1..3)) {
        check(&ptx(&format!(
            ".global .u64 table[4];
            .entry sample(.param .u64 out) {{
                .reg .b64 d, base; .reg .pred p; .shared .u64 tile[4]; .local .u64 depot[4];
                ld.param.u64 base, [out]; {}
            }}",
            code.concat(),
        )))?;
    }
}
