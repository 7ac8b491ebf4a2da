//! What the library tells the user, on standard error.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;
use std::{env, fs, io, process};

use crate::code::{Code, NOT_SUPPORTED};
use crate::export::CALL;

/// Prints a report. It also goes to the file in which `gpu-emulate --error-exitcode` collects the
/// reports of all processes.
pub fn report(text: impl Display) {
    // A single write keeps the reports of several threads apart. The program goes on if it fails.
    let line = format!("gpu-emulate: {text}\n");
    let _ = io::stderr().write_all(line.as_bytes());
    if let Some(path) = env::var_os("GPU_EMULATE_REPORTS") {
        let file = fs::File::options().append(true).open(path);
        let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
    }
}

/// Prints a warning, which `--error-exitcode` does not count.
pub fn warn(text: impl Display) {
    let _ = io::stderr().write_all(format!("gpu-emulate: warning: {text}\n").as_bytes());
}

/// Returns true only for the first call with each `topic`, so that a loop makes one report.
pub fn is_new(topic: &str) -> bool {
    static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    SEEN.lock().unwrap().insert(topic.to_owned())
}

pub fn report_once(text: String) {
    if is_new(&text) {
        report(text);
    }
}

/// Reports something that CUDA leaves undefined, and returns `code` for the caller to fail with.
pub fn misuse(what: impl Display, code: Code) -> Code {
    undefined(format!("{what}, in {}", CALL.get()));
    code
}

/// Reports something that CUDA leaves undefined, where no call fails because of it.
pub fn undefined(what: impl Display) {
    report(what);
    if env::var_os("GPU_EMULATE_ABORT").is_some() {
        process::abort();
    }
}

/// Reports that the current call asks for `feature`, which the library lacks.
pub fn unsupported(feature: impl Display) -> Code {
    report_once(format!("{} is not implemented for {feature}", CALL.get()));
    NOT_SUPPORTED
}
