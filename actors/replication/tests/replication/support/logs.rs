use std::{cell::RefCell, io, sync::Once};

thread_local! {
    static LINES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// What this thread has logged. A simulation runs wholly on its test's thread.
pub struct Logs;

impl Logs {
    pub fn capture() -> Self {
        static SUBSCRIBER: Once = Once::new();
        SUBSCRIBER.call_once(|| {
            tracing_subscriber::fmt().with_ansi(false).without_time().with_writer(|| Logs).init();
        });
        LINES.take();
        Self
    }

    pub fn count(&self, words: &[&str]) -> usize {
        LINES.with_borrow(|bytes| {
            let text = String::from_utf8_lossy(bytes);
            text.lines().filter(|line| words.iter().all(|word| line.contains(word))).count()
        })
    }
}

impl io::Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LINES.with_borrow_mut(|lines| lines.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
