//! Servers as child processes.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(3);

/// Not in `/tmp`, which is often memory, where syncing costs nothing.
pub fn directory() -> TempDir {
    tempfile::Builder::new().prefix("grainery-bench-").tempdir_in("/var/tmp").unwrap()
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn on_path(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file())
}

pub fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(POLL).await;
    }
}

/// In MiB, or NaN where there is no `/proc`.
pub fn peak_memory(process: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok());
    kib.unwrap_or(f64::NAN) / 1024.0
}

/// It is ended when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
    signal: &'static str,
}

impl Process {
    /// `signal` is the one that ends it as a crash would.
    pub fn spawn(command: &mut Command, directory: &Path, signal: &'static str) -> Self {
        let log = directory.join("log");
        let file = File::create(&log).unwrap();
        command.current_dir(directory).stdin(Stdio::null());
        let child = command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        Self { child, log, signal }
    }

    pub async fn until_ready(&mut self, mut answers: impl AsyncFnMut() -> bool) {
        until("the server answers", async || {
            let exited = self.child.try_wait().unwrap().is_some();
            assert!(!exited, "the server exited: {}", fs::read_to_string(&self.log).unwrap());
            answers().await
        })
        .await;
    }

    pub fn peak_memory(&self) -> f64 {
        peak_memory(self.child.id())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let kill = format!("kill -s {} {}", self.signal, self.child.id());
            _ = Command::new("sh").args(["-c", &kill]).status();
            _ = self.child.wait();
        }
    }
}
