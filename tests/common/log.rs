//! Collects what `tracing` logs in this process.

use std::sync::{Arc, Mutex};

use tracing::Level;

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    pub fn install(level: Level) -> Self {
        let (log, subscriber) =
            (Self::default(), tracing_subscriber::fmt().with_ansi(false).with_max_level(level));
        let writer = log.clone();
        subscriber.with_writer(move || writer.clone()).init();
        log
    }

    pub fn text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().clone()).unwrap()
    }
}
