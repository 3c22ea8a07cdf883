use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    path::PathBuf,
    process::{Child, Command},
    sync::Arc,
    thread,
};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use super::{METRICS_OFFSET, Run, eventually, grainery, port};
use crate::providers::support::run;

/// A site's directory, as `init` wrote it.
#[derive(Clone)]
pub struct Site {
    root: Arc<TempDir>,
    pub name: String,
    pub port: u16,
    is_configured_port: bool,
}

pub fn sites<const N: usize>(names: [&str; N]) -> [Site; N] {
    let root = Arc::new(TempDir::new().unwrap());
    let sites = names.map(|name| Site {
        root: root.clone(),
        name: name.into(),
        port: port(),
        is_configured_port: true,
    });
    let specs = sites.each_ref().map(|site| format!("{}=127.0.0.1:{}", site.name, site.port));
    grainery(["init", "--sites", &specs.join(",")]).arg(root.path()).ok();
    sites
}

impl Site {
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(&self.name).join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    #[track_caller]
    pub fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.read(name).contains(from), "{name} has no {from:?}");
        self.write(name, self.read(name).replacen(from, to, 1));
    }

    #[track_caller]
    pub fn configure(&self, from: &str, to: &str) {
        self.edit("grainery.toml", from, to);
    }

    /// Adds to `[replication]`.
    pub fn tune(&self, options: &str) {
        self.configure("[replication]\n", &format!("[replication]\n{options}\n"));
    }

    /// The same site, reached through a silo that listens elsewhere.
    pub fn at_port(&self, port: u16) -> Self {
        Self { port, is_configured_port: false, ..self.clone() }
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// From `clients`, or a section such as `peers.b`.
    pub fn secret(&self, section: &str) -> String {
        let file = self.read("secrets.toml");
        let (_, rest) = file.split_once(&format!("[{section}]")).unwrap();
        rest.split('"').nth(1).unwrap().into()
    }

    pub fn run(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Run {
        let run = grainery(args).arg("--config").arg(self.path("grainery.toml"));
        if self.is_configured_port { run } else { run.arg("--server").arg(self.url()) }
    }

    pub fn serve(&self) -> Server {
        Server::start(self.run(["serve"]))
    }

    pub fn status(&self, tree: &str) -> Value {
        let status: Value = self.run(["status", tree, "--json"]).ok().parse().unwrap();
        status["trees"][0].clone()
    }

    /// Waits until each peer holds what this site holds.
    #[track_caller]
    pub fn settle(&self, tree: &str) {
        eventually("the sites converged", || self.status(tree)["converged"] == true);
    }

    /// The whole response.
    pub fn monitor(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port + METRICS_OFFSET)).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }
}

/// A `grainery serve` process. Dropping it is `kill -9`.
pub struct Server {
    process: Child,
    log: NamedTempFile,
}

impl Server {
    /// Returns once it is serving.
    #[track_caller]
    pub fn start(Run(mut command): Run) -> Self {
        let log = NamedTempFile::new().unwrap();
        let process = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut server = Self { process, log };
        eventually("the server started", || {
            assert_eq!(server.process.try_wait().unwrap(), None, "the server exited");
            server.log().contains("serving")
        });
        server
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn signal(&self, name: &str) {
        run(Command::new("sh").args(["-c", &format!("kill -s {name} {}", self.process.id())]));
    }

    /// Sends SIGTERM, expects a clean exit, and gives the log.
    #[track_caller]
    pub fn stop(mut self) -> String {
        self.signal("TERM");
        eventually("the server stopped", || self.process.try_wait().unwrap().is_some());
        assert_eq!(self.process.wait().unwrap().code(), Some(0));
        self.log()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        if thread::panicking() {
            eprintln!("--- a server's log ---\n{}", self.log());
        }
    }
}
