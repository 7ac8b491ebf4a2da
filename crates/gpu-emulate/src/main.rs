//! The `gpu-emulate` command.

#[cfg(target_os = "linux")]
mod options;
#[cfg(target_os = "linux")]
mod run;

use std::process::ExitCode;

/// The status for a failure of this command itself. `env` and `timeout` use the same.
const OWN_FAILURE: u8 = 125;

#[cfg(target_os = "linux")]
fn main() -> ExitCode {
    ExitCode::from(run::run(&clap::Parser::parse()).unwrap_or_else(|error| {
        eprintln!("gpu-emulate: {error}");
        error.status()
    }))
}

#[cfg(not(target_os = "linux"))]
fn main() -> ExitCode {
    eprintln!("gpu-emulate: this command runs only on Linux. Use WSL or a Linux container.");
    ExitCode::from(OWN_FAILURE)
}
