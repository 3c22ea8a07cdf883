use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use grainery::{
    tcp::{Security, Tcp, Tls},
    transport::{Congested, Endpoint, Inbox, MAX_FRAME_BYTES, NodeId, Refusal, Transport},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::timeout,
};

use super::support::{SECRET, certificates::Authority, filler, free_port};

#[derive(Debug, PartialEq)]
enum News {
    Frame(NodeId, Bytes),
    Undelivered(Bytes, Refusal),
    Broken(NodeId),
}

struct Recorder(mpsc::UnboundedSender<News>);

impl Inbox for Recorder {
    fn deliver(&self, from: &NodeId, frame: Bytes) {
        _ = self.0.send(News::Frame(from.clone(), frame));
    }

    fn undelivered(&self, _: &NodeId, frame: Bytes, refusal: Refusal) {
        _ = self.0.send(News::Undelivered(frame, refusal));
    }

    fn broken(&self, peer: &NodeId) {
        _ = self.0.send(News::Broken(peer.clone()));
    }
}

struct Node {
    id: NodeId,
    endpoint: Arc<dyn Endpoint>,
    news: mpsc::UnboundedReceiver<News>,
}

impl Node {
    async fn bind(tcp: Tcp, generation: u64) -> io::Result<Self> {
        let (recorder, news) = mpsc::unbounded_channel();
        let endpoint = tcp.bind(generation, Arc::new(Recorder(recorder))).await?;
        Ok(Self { id: endpoint.id(), endpoint, news })
    }

    async fn silo(tcp: Tcp) -> Self {
        Self::bind(tcp.listen("127.0.0.1:0".parse().unwrap()), 1).await.unwrap()
    }

    fn send(&self, to: &NodeId, frame: impl Into<Bytes>) {
        self.endpoint.send(to, frame.into()).unwrap();
    }

    async fn next(&mut self) -> News {
        timeout(Duration::from_secs(60), self.news.recv()).await.unwrap().unwrap()
    }

    async fn reaches(&self, other: &mut Node) {
        self.send(&other.id, "hello");
        assert_eq!(other.next().await, News::Frame(self.id.clone(), "hello".into()));
    }

    async fn is_refused(&mut self, by: &NodeId, refusal: Refusal) {
        self.send(by, "hello");
        assert_eq!(self.next().await, News::Undelivered("hello".into(), refusal));
    }
}

fn plain() -> Tcp {
    Tcp::new(SECRET, Security::Plaintext)
}

fn secure(tls: Tls) -> Tcp {
    Tcp::new(SECRET, Security::Tls(tls))
}

#[tokio::test]
async fn frames_of_every_size_arrive_in_order_both_ways() {
    for tcp in [plain(), secure(Authority::new().tls("127.0.0.1"))] {
        let (mut a, mut b) = (Node::silo(tcp.clone()).await, Node::silo(tcp).await);
        let sizes = (0..2000).chain([65_531, 65_532, 65_536, 300_000, 1]);
        let frames: Vec<_> = sizes.map(|size| filler(size as u64, size)).collect();
        for frame in &frames {
            a.send(&b.id, frame.clone());
            b.send(&a.id, frame.clone());
        }
        for frame in frames {
            assert!(a.next().await == News::Frame(b.id.clone(), frame.clone()));
            assert!(b.next().await == News::Frame(a.id.clone(), frame));
        }
    }
}

#[tokio::test]
async fn a_full_queue_refuses_frames_until_it_drains() {
    let (a, mut b) = (Node::silo(plain()).await, Node::silo(plain()).await);
    let largest = filler(0, MAX_FRAME_BYTES);
    a.send(&b.id, largest.clone());
    assert_eq!(a.endpoint.send(&b.id, "more".into()), Err(Congested));
    a.endpoint.flush().await;
    assert!(b.next().await == News::Frame(a.id.clone(), largest));
    a.reaches(&mut b).await;
}

#[tokio::test]
async fn a_client_is_answered_over_its_own_connection() {
    let authority = Authority::new();
    let mut silo = Node::silo(secure(authority.tls("127.0.0.1"))).await;
    let trusting = Tls::trusting(authority.pem().as_bytes()).unwrap();
    let mut client = Node::bind(secure(trusting), 7).await.unwrap();
    client.reaches(&mut silo).await;
    silo.reaches(&mut client).await;

    client.endpoint.close();
    assert_eq!(silo.next().await, News::Broken(client.id.clone()));
    silo.is_refused(&client.id, Refusal::Refused).await;
}

#[tokio::test]
async fn a_closed_port_is_refused_and_a_successor_proves_a_node_gone() {
    let (mut a, mut old) = (Node::silo(plain()).await, Node::silo(plain()).await);
    a.reaches(&mut old).await;
    old.send(&a.id, "last words");
    old.endpoint.flush().await;
    old.endpoint.close();
    let mut new = Node::bind(plain().listen(old.id.address.parse().unwrap()), 2).await.unwrap();

    assert_eq!(a.next().await, News::Frame(old.id.clone(), "last words".into()));
    assert_eq!(a.next().await, News::Broken(old.id.clone()));
    assert_eq!(old.news.recv().await, None, "closing frees the inbox");
    a.is_refused(&old.id, Refusal::Gone).await;
    a.reaches(&mut new).await;

    new.endpoint.close();
    assert_eq!(a.next().await, News::Broken(new.id.clone()));
    a.is_refused(&new.id, Refusal::Refused).await;
}

/// A silo behind a relay that the test controls.
async fn relayed(tcp: Tcp) -> (Node, impl AsyncFn() -> (TcpStream, TcpStream)) {
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let behind = format!("127.0.0.1:{}", free_port());
    let tcp =
        tcp.listen(behind.parse().unwrap()).advertise(relay.local_addr().unwrap().to_string());
    let accept =
        async move || (relay.accept().await.unwrap().0, TcpStream::connect(&behind).await.unwrap());
    (Node::bind(tcp, 1).await.unwrap(), accept)
}

#[tokio::test]
async fn a_connection_that_goes_silent_is_broken_and_made_again() {
    let mut a = Node::silo(plain()).await;
    let (mut b, accept) = relayed(plain()).await;
    for _ in 0..2 {
        a.send(&b.id, "hello");
        let (mut front, mut back) = accept().await;
        tokio::select! {
            biased;
            news = b.next() => assert_eq!(news, News::Frame(a.id.clone(), "hello".into())),
            _ = tokio::io::copy_bidirectional(&mut front, &mut back) => panic!("the relay ended"),
        }
        tokio::time::pause();
        assert_eq!(a.next().await, News::Broken(b.id.clone()));
        assert_eq!(b.next().await, News::Broken(a.id.clone()));
        tokio::time::resume();
    }
}

#[tokio::test]
async fn an_idle_connection_stays_up() {
    let (mut a, mut b) = (Node::silo(plain()).await, Node::silo(plain()).await);
    a.reaches(&mut b).await;
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(120)).await;
    tokio::time::resume();
    a.reaches(&mut b).await;
    b.reaches(&mut a).await;
}

#[tokio::test]
async fn nodes_that_are_set_up_differently_exchange_nothing() {
    let tls = || secure(Authority::new().tls("127.0.0.1"));
    let other_secret = Tcp::new("some other cluster's secret", Security::Plaintext);
    for (ours, theirs) in
        [(plain(), other_secret), (plain(), tls()), (tls(), plain()), (tls(), tls())]
    {
        let (mut a, b) = (Node::silo(ours).await, Node::silo(theirs).await);
        a.is_refused(&b.id, Refusal::Refused).await;
        assert!(b.news.is_empty());
    }
}

#[tokio::test]
async fn a_secret_can_be_changed_silo_by_silo() {
    let next = "the next secret of the cluster";
    let rotated = || Tcp::new(next, Security::Plaintext).also_accept(SECRET);
    for (from, to) in
        [(plain().also_accept(next), rotated()), (rotated(), plain().also_accept(next))]
    {
        Node::silo(from).await.reaches(&mut Node::silo(to).await).await;
    }
}

#[tokio::test]
async fn a_bad_greeting_is_hung_up_on() {
    let (a, mut b) = (Node::silo(plain()).await, Node::silo(plain()).await);
    let later_version = [&b"grainery\0\x02\0\x19"[..], &[b'x'; 25]].concat();
    let no_proof = [&b"grainery\0\x01\0\x19"[..], &[b'x'; 25 + 32], b"\0\0\0\x01!"].concat();
    let greetings: [&[u8]; 5] = [
        b"GET / HTTP/1.1\r\n",
        b"grainery\0\x01\xff\xff",
        b"grainery\0\x01\0\0",
        &later_version,
        &no_proof,
    ];
    for greeting in greetings {
        let mut socket = TcpStream::connect(&*b.id.address).await.unwrap();
        socket.write_all(greeting).await.unwrap();
        let mut answer = Vec::new();
        _ = socket.read_to_end(&mut answer).await;
        assert!(answer.starts_with(b"grainery\0\x01"));
        assert!(!String::from_utf8_lossy(&answer).contains(SECRET));
    }
    a.reaches(&mut b).await;
}

#[tokio::test]
async fn mistakes_in_the_set_up_are_named() {
    let authority = Authority::new();
    let loopback = "127.0.0.1:0".parse().unwrap();
    let trusting = Tls::trusting(authority.pem().as_bytes()).unwrap();
    for (tcp, cause) in [
        (Tcp::new("short", Security::Plaintext), "at least 16 bytes"),
        (plain().listen("0.0.0.0:0".parse().unwrap()), "advertise"),
        (plain().listen(loopback).advertise("no-port"), "not a host and port"),
        (secure(trusting.clone()).listen(loopback), "needs a certificate"),
        (secure(authority.tls("elsewhere.test")).listen(loopback), "not valid for name"),
    ] {
        assert!(!format!("{tcp:?}").contains(SECRET));
        let refusal = Node::bind(tcp, 1).await.err().unwrap().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    let ((certificate, _), (_, other_key)) = (authority.issue("a.test"), authority.issue("b.test"));
    assert!(trusting.identity(certificate.as_bytes(), other_key.as_bytes()).is_err());
    assert!(Tls::trusting(b"not a certificate").unwrap_err().to_string().contains("PEM"));
}
