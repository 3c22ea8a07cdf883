//! The wire format, and the contract suite against sound and broken transports.

use async_trait::async_trait;
use futures::StreamExt;
use grainery_runtime::Client;
use grainery_tree::{Digests, ExportId, model::Vector};
use serde::{Deserialize, Serialize};

use crate::support::*;

async fn in_process(server: Client) -> InProcess {
    let network = InProcess::default();
    network.serve(contract::SERVER, &server);
    network
}

#[sim::test(seeds = 1)]
async fn the_in_process_transport_keeps_the_contract(_sim: Sim) -> Outcome {
    contract::check_snapshot_transport(in_process).await?;
    Ok(contract::check_push_transport(in_process).await?)
}

async fn simulated(sim: &Sim, server: Client) -> Link {
    let serve = move |_, from, request| Link::serve(server.clone(), from, request);
    sim.cluster().name(contract::SERVER).serve(serve).start().await.unwrap();
    Link(sim.cluster().name(contract::CALLER).start().await.unwrap().links())
}

#[sim::test(seeds = 1)]
async fn the_simulated_link_keeps_the_push_contract(sim: Sim) -> Outcome {
    Ok(contract::check_push_transport(async |server: Client| simulated(&sim, server).await).await?)
}

#[sim::test(seeds = 1)]
async fn the_simulated_link_keeps_the_snapshot_contract(sim: Sim) -> Outcome {
    let connect = async |server: Client| simulated(&sim, server).await;
    Ok(contract::check_snapshot_transport(connect).await?)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    IgnoresTheCursor,
    SkipsAChunk,
    DropsRanges,
    LeaksStreams,
    FlattensErrors,
    DropsHints,
}

struct Flawed(InProcess, Flaw);

#[async_trait]
impl SnapshotTransport for Flawed {
    async fn metadata(&self, mut request: SnapshotRequest) -> Result<SnapshotMetadata> {
        request.ranges.retain(|_| self.1 != Flaw::DropsRanges);
        self.0.metadata(request).await.map_err(|error| match self.1 {
            Flaw::FlattensErrors => ReplicationError::Other(error.to_string()),
            _ => error,
        })
    }

    async fn stream(&self, mut request: StreamRequest) -> Result<Chunks> {
        if self.1 == Flaw::IgnoresTheCursor {
            request.cursor.clear();
        }
        let mut chunks = self.0.stream(request).await?;
        Ok(match self.1 {
            Flaw::SkipsAChunk => chunks.skip(1).boxed(),
            Flaw::LeaksStreams => {
                let (queue, mut queued) = tokio::sync::mpsc::unbounded_channel();
                tokio::spawn(async move {
                    while let Some(chunk) = chunks.next().await {
                        let _ = queue.send(chunk);
                    }
                });
                futures::stream::poll_fn(move |task| queued.poll_recv(task)).boxed()
            }
            _ => chunks,
        })
    }

    async fn release(&self, route: Route, export: ExportId) -> Result<()> {
        self.0.release(route, export).await
    }

    async fn digests(&self, route: Route, ranges: Vec<KeyRange>) -> Result<Digests> {
        self.0.digests(route, ranges).await
    }
}

#[async_trait]
impl PushTransport for Flawed {
    async fn push(&self, push: Push) -> Result<Ack> {
        Ok(Ack { hints: Hints::NONE, ..self.0.push(push).await? })
    }
}

#[sim::test(seeds = 1)]
async fn the_contract_catches_broken_transports(_sim: Sim) {
    let flaws = [
        (Flaw::IgnoresTheCursor, "resume at its cursor"),
        (Flaw::SkipsAChunk, "must"),
        (Flaw::DropsRanges, "ranges"),
        (Flaw::LeaksStreams, "stop its source"),
        (Flaw::FlattensErrors, "must be invalid"),
    ];
    for (flaw, rule) in flaws {
        let connect = async |server| Flawed(in_process(server).await, flaw);
        let violation = contract::check_snapshot_transport(connect).await.unwrap_err().to_string();
        assert!(violation.contains(rule), "{flaw:?}: {violation}");
    }
    let connect = async |server| Flawed(in_process(server).await, Flaw::DropsHints);
    let violation = contract::check_push_transport(connect).await.unwrap_err().to_string();
    assert!(violation.contains("an ack must cross unchanged"), "{violation}");
}

/// An ack as a build without flow control knows it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct OldAck {
    vector: Vector,
    peers: Vec<String>,
    refusal: Option<Refusal>,
}

#[test]
fn either_side_can_learn_about_hints_first() {
    let old = OldAck { vector: Vector::default(), peers: vec!["a".into()], refusal: None };
    let mut new: Ack = wire::decode(&wire::encode(&old)).unwrap();
    assert_eq!((new.hints, &new.peers), (Hints::NONE, &old.peers));

    for (size, pause) in [(Some(5), Some(50)), (None, Some(50)), (Some(-1), None), (None, None)] {
        new.hints = Hints { suggested_batch_size: size, pause_for_ms: pause };
        assert_eq!(wire::decode::<OldAck>(&wire::encode(&new)).unwrap(), old);
        assert_eq!(wire::decode::<Ack>(&wire::encode(&new)).unwrap(), new);
    }
}

#[test]
fn a_newer_or_cut_message_is_refused() {
    let mut bytes = wire::encode(&Route::new(T, "a", "b")).to_vec();
    for length in 0..bytes.len() {
        let decoded = wire::decode::<Route>(&bytes[..length]);
        assert!(matches!(decoded, Err(ReplicationError::Malformed(_))));
    }
    bytes[0] = 2;
    let error = wire::decode::<Route>(&bytes).unwrap_err().to_string();
    assert!(error.contains("format version 2"), "{error}");
}

#[test]
fn deep_nesting_in_an_unknown_field_is_refused() {
    let field = [&[1, 0x81, 0xA1, b'x'][..], &[0x91; 100_000], &[0xC0]].concat();
    assert!(matches!(wire::decode::<Hints>(&field), Err(ReplicationError::Malformed(_))));
}
