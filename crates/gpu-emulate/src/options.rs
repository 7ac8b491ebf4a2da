//! The command line.

use std::ffi::OsString;

/// Runs a program that uses CUDA's driver API on a machine with no GPU.
///
/// The program, and every process that it starts, finds two emulated devices. Their kernels run on an
/// interpreter that checks every access, and mistakes are reported on standard error.
#[derive(clap::Parser)]
#[command(version)]
pub struct Options {
    /// Exit with this status if anything was reported, even if the program succeeds
    #[arg(long, value_name = "STATUS", value_parser = clap::value_parser!(u8).range(1..))]
    pub error_exitcode: Option<u8>,

    /// Abort at a misuse of the API, such as a missing wait or a double free
    #[arg(long)]
    pub abort_on_misuse: bool,

    /// The devices' compute capability, such as sm_80 or 8.0 [default: sm_90]
    #[arg(long, value_parser = architecture)]
    pub arch: Option<u64>,

    /// The memory of each device [default: 4]
    #[arg(long, value_name = "GIB", value_parser = clap::value_parser!(u64).range(1..=1024))]
    pub memory: Option<u64>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Options {
    /// Returns the settings of the emulated machine, in the form that the driver reads.
    pub fn machine(&self) -> Option<String> {
        let settings = [("architecture", self.arch), ("memory", self.memory.map(|gib| gib << 30))];
        let given =
            settings.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?)));
        Some(Vec::from_iter(given).join(",")).filter(|settings| !settings.is_empty())
    }
}

/// Returns 80 for `sm_80`, `compute_80`, `sm_80a`, `80` and `8.0`.
fn architecture(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let number =
        text.trim_start_matches("sm").trim_start_matches("compute").trim_start_matches('_');
    let number = number.trim_end_matches(['a', 'f']).replacen('.', "", 1).parse().ok();
    number
        .filter(|it| (50..200).contains(it))
        .ok_or("expected a compute capability, such as sm_80 or 8.0")
}
