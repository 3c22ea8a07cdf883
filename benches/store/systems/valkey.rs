//! Valkey, syncing its append-only file before each answer.

use std::{io, path::PathBuf, process::Command, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::{Mutex, mpsc, oneshot},
};

use super::{
    Client, Replica, Server, Store, System,
    process::{Process, directory, free_port, on_path, until},
};
use crate::data::Record;

const SETTINGS: &str = "--bind 127.0.0.1 --appendonly yes --appendfsync always \
                        --repl-diskless-sync-delay 0 --auto-aof-rewrite-percentage 0";

pub fn program() -> Result<PathBuf, &'static str> {
    on_path("valkey-server").ok_or(
        "Valkey is left out: put valkey-server on PATH (`apt install valkey-server`, \
         `brew install valkey` or `conda install -c conda-forge valkey-server`)",
    )
}

pub struct Valkey {
    process: Option<Process>,
    directory: TempDir,
    port: u16,
    primary: u16,
    system: System,
}

impl Valkey {
    pub async fn start(system: System) -> Self {
        let mut server =
            Self { process: None, directory: directory(), port: free_port(), primary: 0, system };
        server.restart().await;
        server
    }

    async fn follow(&self, host: &str, port: &str) -> Connection {
        let admin = Connection::Own(Socket::open(self.port).await.unwrap().into());
        admin.call(&[b"REPLICAOF", host.as_bytes(), port.as_bytes()]).await;
        admin
    }
}

#[async_trait(?Send)]
impl Server for Valkey {
    async fn connect(&self) -> Client {
        let socket = Socket::open(self.port).await.unwrap();
        Arc::new(match self.system {
            System::ValkeyPipelined => Connection::pipelined(socket),
            _ => Connection::Own(socket.into()),
        })
    }

    async fn restart(&mut self) {
        self.process = None;
        let (mut command, port) = (Command::new(program().unwrap()), self.port);
        command.args(SETTINGS.split_whitespace()).args(["--save", "", "--port", &port.to_string()]);
        let process =
            self.process.insert(Process::spawn(&mut command, self.directory.path(), "KILL"));
        let has_loaded = async || Socket::open(port).await?.call(&encode(&[b"DBSIZE"])).await;
        process.until_ready(async || has_loaded().await.is_ok()).await;
    }

    async fn standby(&self) -> Box<dyn Replica> {
        Box::new(Self { primary: self.port, ..Self::start(self.system).await })
    }

    fn peak_memory(&self) -> f64 {
        self.process.as_ref().unwrap().peak_memory()
    }
}

#[async_trait(?Send)]
impl Replica for Valkey {
    async fn seed(&mut self) {
        let admin = self.follow("127.0.0.1", &self.primary.to_string()).await;
        let done =
            ["master_link_status:up", "aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0"];
        until("Valkey has synced", async || {
            let info = admin.call(&[b"INFO", b"replication", b"persistence"]).await.text.unwrap();
            done.iter().all(|line| str::from_utf8(&info).unwrap().contains(line))
        })
        .await;
    }

    async fn detach(&mut self) {
        self.follow("NO", "ONE").await;
    }

    async fn reattach(&mut self) {
        self.seed().await;
    }
}

/// A reply's number or length, and its text if it is a string.
#[derive(Debug)]
struct Reply {
    number: i64,
    text: Option<Bytes>,
}

fn encode(words: &[&[u8]]) -> Vec<u8> {
    use std::io::Write;

    let mut command =
        Vec::with_capacity(16 + words.iter().map(|word| word.len() + 16).sum::<usize>());
    write!(command, "*{}\r\n", words.len()).unwrap();
    for word in words {
        write!(command, "${}\r\n", word.len()).unwrap();
        command.extend_from_slice(word);
        command.extend_from_slice(b"\r\n");
    }
    command
}

struct Socket(BufReader<TcpStream>);

impl Socket {
    async fn open(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port)).await?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::with_capacity(64 << 10, stream)))
    }

    async fn call(&mut self, command: &[u8]) -> io::Result<Reply> {
        self.0.write_all(command).await?;
        self.reply().await
    }

    async fn reply(&mut self) -> io::Result<Reply> {
        let (is_list, reply) = self.item().await?;
        for _ in 0..if is_list { reply.number } else { 0 } {
            self.item().await?;
        }
        Ok(reply)
    }

    async fn item(&mut self) -> io::Result<(bool, Reply)> {
        let mut line = String::new();
        self.0.read_line(&mut line).await?;
        let Some((kind @ ("+" | ":" | "$" | "*"), rest)) = line.split_at_checked(1) else {
            return Err(io::Error::other(line));
        };
        let mut reply = Reply { number: rest.trim_end().parse().unwrap_or(0), text: None };
        if let ("$", Ok(length)) = (kind, usize::try_from(reply.number)) {
            let mut text = vec![0; length + 2];
            self.0.read_exact(&mut text).await?;
            text.truncate(length);
            reply.text = Some(text.into());
        }
        Ok((kind == "*", reply))
    }
}

enum Connection {
    Own(Mutex<Socket>),
    Pipelined(mpsc::UnboundedSender<(Vec<u8>, oneshot::Sender<Reply>)>),
}

impl Connection {
    /// The commands that are waiting go in one write, and so share a sync.
    fn pipelined(mut socket: Socket) -> Self {
        let (sender, mut queue) = mpsc::unbounded_channel::<(Vec<u8>, oneshot::Sender<_>)>();
        tokio::spawn(async move {
            let (mut waiting, mut commands) = (Vec::new(), Vec::new());
            while queue.recv_many(&mut waiting, 1024).await > 0 {
                commands.clear();
                waiting.iter().for_each(|(command, _)| commands.extend_from_slice(command));
                socket.0.write_all(&commands).await.unwrap();
                for (_, caller) in waiting.drain(..) {
                    _ = caller.send(socket.reply().await.unwrap());
                }
            }
        });
        Self::Pipelined(sender)
    }

    async fn call(&self, words: &[&[u8]]) -> Reply {
        match self {
            Self::Own(socket) => socket.lock().await.call(&encode(words)).await.unwrap(),
            Self::Pipelined(queue) => {
                let (caller, reply) = oneshot::channel();
                queue.send((encode(words), caller)).unwrap();
                reply.await.unwrap()
            }
        }
    }
}

#[async_trait]
impl Store for Connection {
    async fn put(&self, key: &[u8], value: &[u8]) {
        self.call(&[b"SET", key, value]).await;
    }

    async fn get(&self, key: &[u8]) -> Option<Bytes> {
        self.call(&[b"GET", key]).await.text
    }

    async fn load(&self, records: Vec<Record>) {
        self.atomic(records).await;
    }

    async fn atomic(&self, records: Vec<Record>) {
        let mut words = vec![&b"MSET"[..]];
        records.iter().for_each(|(key, value)| words.extend([&key[..], value]));
        self.call(&words).await;
    }

    async fn count(&self) -> u64 {
        self.call(&[b"DBSIZE"]).await.number as u64
    }

    async fn increment(&self, key: &[u8], by: i64) -> i64 {
        self.call(&[b"INCRBY", key, by.to_string().as_bytes()]).await.number
    }

    async fn add(&self, set: &[u8], member: &[u8]) {
        self.call(&[b"SADD", set, member]).await;
    }

    async fn members(&self, set: &[u8]) -> u64 {
        self.call(&[b"SMEMBERS", set]).await.number as u64
    }
}
