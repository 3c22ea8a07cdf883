use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use grainery::{
    grpc::{
        ClientError, Connection,
        proto::{self, Mutation},
    },
    tree::{KeyRange, Value, limits::MAX_VALUE_BYTES},
};
use prost::Message;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tonic::Code;

use super::support::{raw::*, *};

const HOUR: Duration = Duration::from_secs(3600);

fn rpcs(site: &Site) -> u32 {
    let metrics = site.silo.metrics().encode();
    let counter = r#"grainery_grpc_requests_total{caller="client",outcome="admitted"} "#;
    metrics.lines().find_map(|line| line.strip_prefix(counter)).unwrap().parse().unwrap()
}

#[tokio::test]
async fn values_are_put_read_and_deleted() {
    let site = Site::alone().await;
    let tree = site.remote("t").await;
    assert_eq!(tree.get("key").await, Ok(None));
    let largest = Bytes::from(vec![0xFF; MAX_VALUE_BYTES]);
    for (key, bytes) in [(&b"key"[..], Bytes::new()), (b"", "x".into()), (b"\0\xFF", largest)] {
        tree.put(key, &bytes).await.unwrap();
        assert!(site.tree("t").get(key).await.unwrap() == Some(bytes.clone()));
        assert!(tree.get(key).await == Ok(value(bytes.clone())));
        assert!(entries(&tree, ..).await[0].value == Value::Bytes(bytes));
        tree.delete(key).await.unwrap();
        assert_eq!(tree.get(key).await, Ok(None));
    }
}

#[tokio::test]
async fn counters_and_sets() {
    let site = Site::alone().await;
    let (counters, sets) = (site.remote("counters").await, site.remote("sets").await);
    assert_eq!(counters.increment("n", 5).await, Ok(5));
    assert_eq!(counters.increment("n", -5).await, Ok(0));
    assert_eq!(counters.get("n").await, Ok(Some(Value::Counter(0))));

    sets.write(["x", "y", "z"].map(|member| Mutation::add("s", member))).await.unwrap();
    sets.add("s2", "w").await.unwrap();
    sets.remove("s", "y").await.unwrap();
    assert_eq!(
        (sets.contains("s", "x").await, sets.contains("s", "y").await),
        (Ok(true), Ok(false))
    );
    let members = entries(&sets, KeyRange::single("s")).await.into_iter().map(|entry| entry.value);
    assert!(members.eq(["x", "z"].map(|member| Value::Member(member.into()))));
    assert_eq!(
        sets.describe().await,
        Ok(proto::Description { mode: "or-set".into(), replicated: false })
    );
}

#[tokio::test]
async fn expiries_cross_in_both_directions() {
    let site = Site::alone().await;
    let client = site.connect().await;
    client.tree("t").with_ttl(HOUR).put("put", "").await.unwrap();
    client.tree("t").write([Mutation::put("written", "").ttl(HOUR)]).await.unwrap();
    client.tree("counters").with_ttl(HOUR).increment("n", 1).await.unwrap();
    client.tree("sets").with_ttl(HOUR).add("s", "x").await.unwrap();
    for (name, count) in [("t", 2), ("counters", 1), ("sets", 1)] {
        let found = entries(&client.tree(name), ..).await;
        let left =
            found.iter().map(|entry| entry.expires_at.unwrap().duration_since(site.silo.now()));
        assert_eq!(
            left.filter(|left| (HOUR / 2..HOUR * 2).contains(left.as_ref().unwrap())).count(),
            count
        );
    }
    let original = entries(&client.tree("t"), ..).await;
    client.tree("copy").write(original.iter().cloned().map(Mutation::from)).await.unwrap();
    assert_eq!(entries(&client.tree("copy"), ..).await, original);
}

#[tokio::test]
async fn a_long_scan_arrives_whole_and_in_order() {
    let site = Site::alone().await;
    fill(&site.tree("t"), 5000).await;
    let tree = site.remote("t").await;
    let keys = entries(&tree, ..).await.into_iter().map(|entry| entry.key);
    assert!(keys.eq((0..5000).map(|n| format!("key {n:05}"))));
    assert_eq!(entries(&tree, KeyRange::prefix("key 012")).await.len(), 100);
    assert_eq!(
        tree.first("key 01000".., 3).await,
        Ok(entries(&tree, "key 01000".."key 01003").await)
    );
    assert!(tree.first(.., 4000).await == Ok(entries(&tree, .."key 04000").await));
    assert_eq!(tree.first("z".., 3).await, Ok(Vec::new()));
    assert_eq!(tree.delete_range("key 00010".."key 04990").await, Ok(4980));
    assert_eq!(entries(&tree, ..).await.len(), 20);

    let range = Some(KeyRange::starting_at("key 00005").into());
    let both = proto::ScanRequest {
        tree: "t".into(),
        range,
        prefix: "key 00".into(),
        key: None,
        limit: None,
    };
    let raw = Raw::open(&site.url).await;
    let found = raw.call("/grainery.v1.Trees/Scan", AS_CLIENT, both.encode_to_vec()).await;
    assert_eq!(proto::Entries::decode(found.unwrap()).unwrap().entries.len(), 5);
}

#[tokio::test]
async fn a_batch_with_one_bad_change_writes_nothing() {
    let site = Site::alone().await;
    let tree = site.remote("t").await;
    let with = |bad| [Mutation::put("good", "x"), bad];
    assert_eq!(
        failure(tree.atomic(with(Mutation::increment("n", 1))).await).0,
        Code::FailedPrecondition
    );
    assert_eq!(failure(tree.write(with(Mutation::default())).await).0, Code::InvalidArgument);
    assert_eq!(entries(&tree, ..).await, []);
    tree.atomic(with(Mutation::put("other", "y"))).await.unwrap();
    assert_eq!(entries(&tree, ..).await.len(), 2);
}

#[tokio::test]
async fn a_failed_call_has_its_own_code_and_spares_those_beside_it() {
    let site = Site::alone().await;
    let client = site.connect().await;
    let (tree, nameless, counters) = (client.tree("t"), client.tree(" "), client.tree("counters"));
    counters.increment("n", i64::MAX).await.unwrap();
    let (unnamed, long, longer, mode, overflow, good) = tokio::join!(
        nameless.put("key", ""),
        tree.put([0; 5000], ""),
        tree.get(vec![0; 100_000]),
        tree.add("key", ""),
        counters.increment("n", 1),
        tree.put("key", "value"),
    );
    assert_eq!(
        [failure(unnamed).0, failure(long).0, failure(longer).0],
        [Code::InvalidArgument; 3]
    );
    assert_eq!(
        (failure(mode).0, failure(overflow).0),
        (Code::FailedPrecondition, Code::OutOfRange)
    );
    assert_eq!(good, Ok(()));
}

#[tokio::test]
async fn concurrent_calls_share_one_rpc_and_each_gets_its_own_answer() {
    let site = Site::alone().await;
    let counters = site.remote("counters").await;
    let calls = (0..3000).map(|n: i64| counters.increment(n.to_string(), n));
    assert_eq!(try_join_all(calls).await, Ok(Vec::from_iter(0..3000)));
    assert_eq!(rpcs(&site), 2, "one as it connected, and one for the calls");
}

#[tokio::test]
async fn calls_run_exactly_once_while_the_server_keeps_ending_their_stream() {
    let site = Site::alone().await;
    let counters = site.remote("counters").await;
    let caller = async |_| {
        let mut seen = Vec::new();
        for _ in 0..50 {
            let count = counters.increment("n", 1).await.unwrap();
            if count % 37 == 0 {
                site.secrets.replace(keyrings()).unwrap();
            }
            seen.push(count);
        }
        seen
    };
    let seen: BTreeSet<_> = join_all((0..20).map(caller)).await.into_iter().flatten().collect();
    assert_eq!(seen, (1..=1000).collect());
    assert!(rpcs(&site) > 10);
}

#[tokio::test]
async fn a_connection_outlives_its_server() {
    let site = Site::alone().await;
    let tree = site.remote("t").await;
    tree.put("key", "value").await.unwrap();
    site.services.drain();
    site.server.await.unwrap().unwrap();
    let error = tree.get("key").await.unwrap_err();
    assert!(matches!(error, ClientError::Unreachable(_)), "{error:?}");

    let listener = TcpListener::bind(&site.url["http://".len()..]).await.unwrap();
    tokio::spawn(plaintext(&site.silo, secrets()).serve(listener, None).unwrap());
    assert_eq!(tree.get("key").await, Ok(value("value")));
}

#[tokio::test]
async fn a_call_whose_connection_is_cut_is_reported_and_not_repeated() {
    let (site, (listener, url)) = (Site::alone().await, listen().await);
    let (address, (opened, mut links)) = (site.url["http://".len()..].to_owned(), mpsc::channel(8));
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(&address).await.unwrap();
            let link = tokio::spawn(async move { copy_bidirectional(&mut near, &mut far).await });
            opened.send(link).await.unwrap();
        }
    });
    let counters = Connection::open(&url, TOKEN, None).await.unwrap().tree("counters");
    counters.increment("n", 1).await.unwrap();

    site.silo.pause();
    let cut = async {
        // Answered without the silo, and so after the call before it has arrived.
        counters.get([0; 5000]).await.unwrap_err();
        links.recv().await.unwrap().abort();
    };
    let (outcome, ()) = tokio::join!(biased; counters.increment("n", 1), cut);
    assert!(matches!(outcome, Err(ClientError::Interrupted(_))), "{outcome:?}");
    site.silo.resume();
    let count = counters.get("n").await.unwrap();
    assert!(matches!(count, Some(Value::Counter(1 | 2))), "{count:?}");
}

#[tokio::test]
async fn a_stream_that_ends_unanswered_fails_its_calls_for_what_is_known_of_them() {
    let increment = async |ending| {
        let connection =
            Connection::open(&super::support::raw::mute(ending).await, TOKEN, None).await?;
        connection.tree("counters").increment("n", 1).await
    };
    let by_a_proxy = increment(Some(tonic::Status::unavailable("upstream reset"))).await;
    assert_eq!(by_a_proxy, Err(ClientError::Interrupted("upstream reset".into())));
    let in_good_order = increment(None).await;
    assert!(matches!(in_good_order, Err(ClientError::Unreachable(_))), "{in_good_order:?}");
}
