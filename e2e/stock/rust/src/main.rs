//! A game and a matchmaker written against Agones' own crate.
//!
//!     stock-client play                              every stable and beta call
//!     stock-client allocate PORT CA CERTIFICATE KEY  one allocation over mTLS

use std::{error::Error, fs, time::Duration};

use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

#[allow(clippy::all, clippy::allow_attributes, reason = "generated")]
mod allocation {
    tonic::include_proto!("allocation");
}

type Outcome = Result<(), Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [_, port, files @ ..] => allocate(port, &files.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?).await,
        _ => play().await,
    }
}

async fn play() -> Outcome {
    let mut sdk = agones::Sdk::new(None, None).await?;
    let mut watch = sdk.watch_gameserver().await?;
    let mut sees = async |state: &str| {
        while watch.message().await.unwrap().unwrap().status.unwrap().state != state {}
    };
    let health = sdk.health_check();
    health.send(()).await?;
    sdk.ready().await?;
    sees("Ready").await;
    sdk.reserve(Duration::from_secs(1)).await?;
    sees("Reserved").await;
    sees("Ready").await;
    sdk.allocate().await?;
    sees("Allocated").await;

    sdk.set_label("map", "dust").await?;
    sdk.set_annotation("motd", "good luck").await?;
    assert!(sdk.set_label("map", "not legal").await.is_err());
    let metadata = sdk.get_gameserver().await?.object_meta.unwrap();
    assert_eq!(
        [&metadata.labels["agones.dev/sdk-map"], &metadata.annotations["agones.dev/sdk-motd"]],
        ["dust", "good luck"]
    );
    assert!(metadata.annotations.contains_key("agones.dev/last-allocated"));

    let mut beta = sdk.beta().clone();
    beta.increment_counter("rooms", 4).await?;
    beta.decrement_counter("rooms", 2).await?;
    assert_eq!(beta.get_counter_count("rooms").await?, 3);
    beta.set_counter_count("rooms", 10).await?;
    assert!(beta.increment_counter("rooms", 1).await.is_err());
    beta.set_counter_capacity("rooms", 5).await?;
    assert_eq!((beta.get_counter_count("rooms").await?, beta.get_counter_capacity("rooms").await?), (5, 5));
    beta.set_list_capacity("players", 4).await?;
    beta.append_list_value("players", "ada").await?;
    assert!(beta.append_list_value("players", "one too many").await.is_err());
    beta.delete_list_value("players", "test1").await?;
    assert_eq!((beta.get_list_capacity("players").await?, beta.get_list_length("players").await?), (4, 3));
    assert!(beta.list_contains("players", "ada").await?);
    assert_eq!(beta.get_list_values("players").await?, ["test0", "test2", "ada"]);

    sdk.ready().await?;
    sees("Ready").await;
    sdk.shutdown().await?;
    sees("Shutdown").await;
    Ok(())
}

async fn allocate(port: &str, pem: &[Vec<u8>]) -> Outcome {
    let tls = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(&pem[0]))
        .identity(Identity::from_pem(&pem[1], &pem[2]));
    let channel = Channel::from_shared(format!("https://localhost:{port}"))?.tls_config(tls)?.connect().await?;
    let selector = allocation::GameServerSelector {
        match_labels: [("agones.dev/fleet".into(), "arena".into())].into(),
        ..Default::default()
    };
    let action = allocation::ListAction { add_values: vec!["ada".into()], ..Default::default() };
    let mut request = tonic::Request::new(allocation::AllocationRequest {
        namespace: "games".into(),
        game_server_selectors: vec![selector],
        lists: [("players".into(), action)].into(),
        ..Default::default()
    });
    request.metadata_mut().insert("flattop-wait", "60s".parse()?);
    let reply = allocation::allocation_service_client::AllocationServiceClient::new(channel)
        .allocate(request)
        .await?
        .into_inner();
    println!(
        "{} {}:{} {:?}",
        reply.game_server_name, reply.address, reply.ports[0].port, reply.lists["players"].values
    );
    Ok(())
}
