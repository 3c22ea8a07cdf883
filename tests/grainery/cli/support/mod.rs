mod run;
mod site;

use std::{
    fmt::Write,
    net::TcpListener,
    process,
    sync::atomic::{AtomicU16, Ordering},
    time::{Duration, Instant},
};

pub use self::{
    run::{Run, grainery},
    site::{Server, Site, sites},
};

const PATIENCE: Duration = Duration::from_secs(90);
/// Where `init` puts a site's metrics, from its own port.
const METRICS_OFFSET: u16 = 2000;

/// Below the ports that outgoing connections take, so that it is still free after a restart.
pub fn port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let (block, start) = ((process::id() % 5) as u16, (process::id() % 19) as u16);
    let next =
        || 10_000 + block * 4000 + (start * 100 + NEXT.fetch_add(1, Ordering::Relaxed)) % 2000;
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let mut ports = std::iter::repeat_with(next).take(2000);
    ports.find(|&port| is_free(port) && is_free(port + METRICS_OFFSET)).expect("a free port")
}

/// Other processes run on the real clock, so all that a test can do is look again.
#[track_caller]
#[expect(clippy::disallowed_methods)]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(40));
    }
}

/// Lines in key order, exactly as `scan` prints them.
pub fn records(count: usize) -> String {
    (0..count).fold(String::new(), |mut lines, n| {
        writeln!(lines, r#"{{"key": "città/{n:07}", "value": "{:064x}"}}"#, n * 7919).unwrap();
        lines
    })
}
