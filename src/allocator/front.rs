//! The allocator's port. The leader serves it, and another replica passes each connection on to the leader.
//!
//! Connections are passed on below TLS, so the leader checks the caller's own certificate and replicas need no
//! credentials for each other.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::{Extension, Router};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, warn};

use super::tls::{Peer, Tls};
use crate::cluster::lease::Leader;

const MOST_CONNECTIONS: usize = 16_384;
/// Long enough to sit out an election after a crash.
const SET_UP_TIME: Duration = Duration::from_secs(20);

/// A connection that has not authenticated by then is asked to close, and gives up its place.
const STRANGERS_STAY: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct Front {
    pub routes: Router,
    pub tls: Arc<Tls>,
    pub leader: watch::Receiver<Leader>,
    pub stopping: CancellationToken,
    pub connections: TaskTracker,
}

enum Route {
    Here,
    Onwards(TcpStream, Leader),
}

impl Front {
    pub async fn serve(self, listener: TcpListener) {
        while let Some(accepted) = self.stopping.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, from)) if self.connections.len() < MOST_CONNECTIONS => {
                    let front = self.clone();
                    self.connections.spawn(async move {
                        if let Err(error) = front.connection(stream).await {
                            debug!(%from, "a connection ended: {error:#}");
                        }
                    });
                }
                Ok(_) => {}
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn connection(mut self, mut stream: TcpStream) -> anyhow::Result<()> {
        stream.set_nodelay(true)?;
        match timeout(SET_UP_TIME, self.route()).await?? {
            Route::Here => self.answer(stream).await,
            Route::Onwards(mut onwards, leader) => tokio::select! {
                copied = tokio::io::copy_bidirectional(&mut stream, &mut onwards) => Ok(copied.map(drop)?),
                // A leader that resigns still has replies to send. A frozen one would hold its callers for ever.
                () = async {
                    self.leader.wait_for(|now| *now != leader).await.ok();
                    sleep(Duration::from_secs(1)).await;
                } => Ok(()),
            },
        }
    }

    /// Holds the caller while there is no leader to reach.
    async fn route(&mut self) -> anyhow::Result<Route> {
        loop {
            let leader = *self.leader.borrow_and_update();
            match leader {
                Leader::Us => return Ok(Route::Here),
                Leader::Other(address) => {
                    if let Ok(onwards) = connect(address).await {
                        return Ok(Route::Onwards(onwards, leader));
                    }
                }
                Leader::Unknown | Leader::Nobody => {}
            }
            timeout(Duration::from_millis(500), self.leader.changed()).await.unwrap_or(Ok(()))?;
        }
    }

    async fn answer(self, stream: TcpStream) -> anyhow::Result<()> {
        let handshake = async {
            let config = self.tls.server_config().await.ok_or(std::io::ErrorKind::NotConnected)?;
            TlsAcceptor::from(config).accept(stream).await
        };
        let stream = timeout(SET_UP_TIME, handshake).await?.inspect_err(|error| {
            if let Some(cause @ rustls::Error::InvalidCertificate(_)) =
                error.get_ref().and_then(|cause| cause.downcast_ref())
            {
                warn!(%cause, "cannot read a client's certificate; it must be X.509 version 3");
            }
        })?;
        let peer = Arc::new(Peer::new(self.tls, stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec()));
        let service = TowerToHyperService::new(tower::Layer::layer(&Extension(peer.clone()), self.routes));
        let mut server = auto::Builder::new(TokioExecutor::new());
        server.http1().timer(TokioTimer::new()).header_read_timeout(Duration::from_mins(2));
        server
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(Duration::from_mins(1))
            .max_concurrent_streams(4096);
        let mut connection = std::pin::pin!(server.serve_connection(TokioIo::new(stream), service));
        let is_a_stranger = async {
            sleep(STRANGERS_STAY).await;
            peer.is_trusted() != Some(Ok(())) && !peer.is_welcome()
        };
        tokio::select! {
            ended = connection.as_mut() => return ended.map_err(anyhow::Error::from_boxed),
            () = self.stopping.cancelled() => {}
            true = is_a_stranger => {}
        }
        connection.as_mut().graceful_shutdown();
        timeout(STRANGERS_STAY, connection).await?.map_err(anyhow::Error::from_boxed)
    }
}

async fn connect(address: SocketAddr) -> anyhow::Result<TcpStream> {
    let stream = timeout(Duration::from_secs(1), TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}
