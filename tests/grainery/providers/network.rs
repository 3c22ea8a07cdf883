//! Grains called over TLS by a client, which may be of a later release than the silo.

use std::sync::Arc;

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use grainery::{
    Error, Fault, Grain, Silo, Streaming,
    storage::Memory,
    tcp::{Security, Tcp},
    transport::MAX_FRAME_BYTES,
};

use super::support::{SECRET, certificates::Authority, filler};

#[derive(Grain)]
#[grain(name = "echo", key = String)]
struct Echo;

#[grainery::methods]
impl Echo {
    pub fn repeat(&self, value: Bytes, times: usize) -> Streaming<Bytes> {
        Streaming::new(stream::iter(vec![Ok(value); times]))
    }

    pub fn multiply(&self, value: Bytes, times: usize) -> Bytes {
        value.repeat(times).into()
    }
}

#[derive(Grain)]
#[grain(name = "echo", key = String)]
struct LaterEcho;

#[grainery::methods]
impl LaterEcho {
    pub fn shout(&self) {}
}

#[derive(Grain)]
#[grain(name = "novelty", key = ())]
struct Novelty;

#[grainery::methods]
impl Novelty {
    pub fn greet(&self) {}
}

async fn silo_and_client() -> (Silo, Silo) {
    let tcp = Tcp::new(SECRET, Security::Tls(Authority::new().tls("127.0.0.1")));
    let listening = tcp.clone().listen("127.0.0.1:0".parse().unwrap());
    let builder = Silo::builder().storage(Arc::new(Memory::default()));
    let silo = builder.clone().transport(Arc::new(listening)).grain::<Echo>().start().await;
    (silo.unwrap(), builder.transport(Arc::new(tcp)).connect().await.unwrap())
}

#[tokio::test]
async fn values_and_streams_cross_the_network() {
    let (_silo, client) = silo_and_client().await;
    for (key, size, times) in [("", 0, 1), ("ключ", 100, 5000), ("large", 3 << 20, 2)] {
        let (echo, value) = (client.grain::<Echo>(key), filler(0, size));
        assert!(echo.multiply(value.clone(), times).await.unwrap() == value.repeat(times));
        let items = echo.repeat(value.clone(), times).await.unwrap();
        assert!(items.try_collect::<Vec<_>>().await.unwrap() == vec![value; times]);
    }
}

#[tokio::test]
async fn a_value_too_large_for_a_frame_fails_only_its_own_call() {
    let (_silo, client) = silo_and_client().await;
    let echo = client.grain::<Echo>("echo");
    let sent = echo.multiply(filler(0, MAX_FRAME_BYTES), 0).await;
    assert!(matches!(sent, Err(Error::NotRun(Fault::Codec(_)))));
    let returned = echo.multiply(filler(0, 1 << 20), MAX_FRAME_BYTES >> 20).await;
    assert!(matches!(returned, Err(Error::MaybeRan(Fault::Codec(_)))));
    assert_eq!(echo.multiply("a".into(), 2).await.unwrap(), "aa");
}

#[tokio::test]
async fn what_a_silo_lacks_is_named() {
    let (_silo, client) = silo_and_client().await;
    let shout = client.grain::<LaterEcho>("echo").shout().await;
    assert_eq!(shout, Err(Error::NotRun(Fault::UnknownMethod("shout".into()))));
    let greeting = client.grain::<Novelty>(()).greet().await;
    assert_eq!(greeting, Err(Error::NotRun(Fault::UnknownGrain("novelty".into()))));
}
