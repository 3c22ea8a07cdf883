use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, future::try_join_all};
use grainery::{
    Silo,
    postgres::Postgres,
    sim::conformance,
    storage::{Batch, ETag, Sled, Storage, StorageError},
    tree::{KeyRange, Tree, Trees, limits::MAX_VALUE_BYTES},
};

use super::support::{
    certificates::Authority,
    database::{Database, PASSWORD},
    filler, get, put,
};

async fn connect(database: &Database, cluster: &str) -> Postgres {
    Postgres::connect(&database.url(), cluster).await.unwrap()
}

async fn refusal(url: &str) -> String {
    let refusal = Postgres::connect(url, "site").await.unwrap_err().to_string();
    assert!(!refusal.contains(PASSWORD), "{refusal}");
    refusal
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn conforms() {
    let database = Database::start();
    let longest_name = "n".repeat(255);
    let open = async || connect(&database, &longest_name).await;
    conformance::storage(Arc::new(open().await)).await.unwrap();
    conformance::reminders(Arc::new(open().await)).await.unwrap();
    conformance::reopening(open).await.unwrap();
}

#[tokio::test]
#[ignore = "starts PostgreSQL"]
async fn clusters_that_start_together_share_a_schema_and_no_rows() {
    let database = Database::start();
    let names = ["a", "A", "a'; DROP TABLE grainery_rows; --", "b", "c", "d", "e", "f"];
    let url = database.url();
    let clusters = try_join_all(names.map(|name| Postgres::connect(&url, name))).await.unwrap();
    for (cluster, name) in clusters.iter().zip(names) {
        let mut batch = Batch::new(ETag(1));
        batch.check("name", None).put("name", name);
        cluster.commit(batch).await.unwrap();
    }
    for (cluster, name) in clusters.iter().zip(names) {
        assert_eq!(get(cluster, "name").await.unwrap().unwrap(), name);
        assert_eq!(cluster.scan(b"", b"z", 9).await.unwrap().len(), 1);
    }

    database.sql("UPDATE grainery_schema SET version = 2");
    let newer = Postgres::connect(&url, "a").await.unwrap_err();
    assert!(matches!(newer, StorageError::NewerFormat { found: 2, known: 1, .. }), "{newer}");
}

#[tokio::test]
#[ignore = "starts PostgreSQL"]
async fn concurrent_commits_share_transactions_and_outlive_a_crash() {
    let database = Database::start();
    let storage = connect(&database, "site").await;
    try_join_all((0..1000).map(|n| put(&storage, n.to_string(), "v"))).await.unwrap();
    put(&storage, "last", "v").await.unwrap();
    database.crash();
    assert!(matches!(put(&storage, "lost", "v").await, Err(StorageError::Unavailable(_))));
    database.resume();

    assert!(get(&storage, "last").await.unwrap().is_some());
    assert_eq!(storage.scan(b"", b"z", usize::MAX).await.unwrap().len(), 1001);
    let transactions = database.sql("SELECT count(DISTINCT xmin::text) FROM grainery_rows");
    assert!(transactions.parse::<u32>().unwrap() < 100, "{transactions}");
    for key in ["on each", "connection"] {
        put(&storage, key, "v").await.unwrap();
    }
}

#[tokio::test]
#[ignore = "starts PostgreSQL"]
async fn a_large_batch_and_a_small_one_exclude_each_other() {
    let database = Database::start();
    let storage = connect(&database, "site").await;
    for round in 0..10 {
        let claim = |mine: &str, other: &str, rows: usize| {
            let mut batch = Batch::new(ETag(1));
            batch.check(format!("{round}{other}"), None).put(format!("{round}{mine}"), "v");
            (0..rows).for_each(|n| _ = batch.put(n.to_string(), "v"));
            storage.commit(batch)
        };
        let late = async {
            tokio::time::sleep(std::time::Duration::from_millis(5 * round)).await;
            claim("small", "large", 0).await
        };
        let (large, small) = tokio::join!(claim("large", "small", 2000), late);
        assert_ne!(large.is_ok(), small.is_ok());
    }
}

#[tokio::test]
#[ignore = "starts PostgreSQL"]
async fn the_server_is_verified_and_so_is_the_password() {
    let database = Database::start();
    let trusting = |url: &str, file: &std::path::Path| {
        format!("{url}?sslmode=verify-full&application_name=tls&sslrootcert={}", file.display())
    };
    let url = trusting(&database.url(), &database.authority_file());
    let storage = Postgres::connect(&url, "site").await.unwrap();
    put(&storage, "key", "v").await.unwrap();
    let encrypted = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
                     WHERE application_name = 'tls'";
    assert_eq!(database.sql(encrypted), "t");

    let other = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&other, Authority::new().pem()).unwrap();
    assert!(refusal(&trusting(&database.url(), other.path())).await.contains("certificate"));
    assert!(refusal(&url.replace("127.0.0.1", "localhost")).await.contains("not valid for name"));
    let wrong = url.replace(PASSWORD, &PASSWORD.repeat(2));
    assert!(refusal(&wrong).await.contains("password authentication failed"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "starts PostgreSQL"]
async fn a_backup_moves_a_tree_here_from_sled() {
    let (directory, database) = (tempfile::tempdir().unwrap(), Database::start());
    let start = async |storage: Arc<dyn Storage>| {
        let silo = Trees::new("site").install(Silo::builder().storage(storage)).start().await;
        let silo = silo.unwrap();
        (Tree::open(&silo, "tree").unwrap(), silo)
    };
    let (old, _silo) = start(Arc::new(Sled::open(&directory).unwrap())).await;
    let size = |n| if n == 0 { MAX_VALUE_BYTES } else { 200 };
    old.put_many((0..20_000).map(|n| (n.to_string(), filler(n, size(n))))).await.unwrap();

    let (new, silo) = start(Arc::new(connect(&database, "site").await)).await;
    new.restore(old.backup().map(|part| Ok(part.unwrap()))).await.unwrap();
    silo.kill();
    let (new, _silo) = start(Arc::new(connect(&database, "site").await)).await;
    let entries = async |tree: Tree| tree.scan(KeyRange::prefix("")).try_collect::<Vec<_>>().await;
    let moved = entries(new).await.unwrap();
    assert!(moved.len() == 20_000 && moved == entries(old).await.unwrap());
}

#[tokio::test]
async fn mistakes_in_a_url_are_named_without_its_password() {
    for (url, cause) in [
        ("mysql://app:PASSWORD@127.0.0.1/db", "must start with postgres://"),
        ("postgres://app:a@PASSWORD@127.0.0.1/db", "%40"),
        ("postgres://app:PASSWORD@127.0.0.1:port/db", "port"),
        ("postgres://app:PASSWORD@127.0.0.1/db?sslmode=on", "sslmode must be"),
        ("postgres://app:PASSWORD@127.0.0.1/db?sslrootcert=no%20such.pem", "no such.pem"),
        ("postgres://app:a?PASSWORD=@127.0.0.1/db?colour=red", "unknown option `colour`"),
    ] {
        let refusal = refusal(&url.replace("PASSWORD", PASSWORD)).await;
        assert!(refusal.contains(cause), "{refusal}");
    }
}
