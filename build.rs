//! Generates the gRPC code from `proto/`. protox parses the files, so nobody needs `protoc`.

#[cfg(feature = "grpc")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    use std::{env, fs, path::PathBuf};

    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_source_info(true).open_files([
        "grainery/v1/admin.proto",
        "grainery/v1/trees.proto",
        "orleans/lattice/replication/replication.proto",
    ])?;
    let descriptors = PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(descriptors, compiler.encode_file_descriptor_set())?;

    let mut generator = tonic_prost_build::configure()
        .build_transport(false)
        .codec_path("crate::grpc::codec::Bounded")
        .bytes(".");
    for status in ["SiteStatus", "TreeStatus", "PeerStatus"] {
        let message = format!(".grainery.v1.{status}");
        generator = generator.message_attribute(message, "#[derive(serde::Serialize)]");
    }
    Ok(generator.compile_fds(compiler.file_descriptor_set())?)
}

#[cfg(not(feature = "grpc"))]
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
