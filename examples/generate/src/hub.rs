//! Downloading from the Hugging Face hub, into the cache that its other clients use.

use std::path::PathBuf;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFResult, split_id};
use indicatif::{ProgressBar, ProgressStyle};

pub async fn download(model: &str, file: &str) -> HFResult<PathBuf> {
    let (owner, name) = split_id(model);
    let model = HFClient::new()?.model(owner, name);
    let request = || model.download_file().filename(file);
    if let Ok(cached) = request().local_files_only(true).send().await {
        return Ok(cached);
    }
    eprintln!("downloading {file}");
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
    request().progress(Bar(bar)).send().await
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
