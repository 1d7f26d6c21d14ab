//! Random edits, allocations and failures. Every pass of [`World`] also checks that no live server is deleted.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{World, crash, image_of};
use crate::{
    api::GameServer,
    controller::squad::rollout::least_available,
    fixtures::{self, at},
};

#[derive(Clone, Debug)]
enum Happening {
    Scale(u32),
    Ship(&'static str),
    Edit(Value),
    Allocate(prop::sample::Index),
    EndMatch(prop::sample::Index),
    Crash(prop::sample::Index),
    Advance(prop::sample::Index),
    Wait(i64),
    LoseMemory,
}

fn pace() -> impl Strategy<Value = Value> {
    let amount = || prop::sample::select(vec![json!(0), json!(1), json!(3), json!("25%"), json!("100%")]);
    (amount(), amount()).prop_map(|(surge, unavailable)| json!({"maxSurge": surge, "maxUnavailable": unavailable}))
}

fn any_edit() -> impl Strategy<Value = Value> {
    let name = prop::sample::select(vec!["Recreate", "RollingUpdate", "CanaryUpdate", "InplaceUpdate"]);
    let order = prop::sample::select(vec!["createFirst", "deleteFirst"]);
    prop_oneof![
        3 => (name, order, 0..12, pace()).prop_map(|(name, order, threshold, pace)| json!({"strategy": {
            "type": name, "rollingUpdate": pace, "canaryUpdate": {"type": order, "threshold": threshold}, "inplaceUpdate": {"threshold": threshold},
        }})),
        1 => any::<bool>().prop_map(|paused| json!({"paused": paused})),
        1 => any::<bool>().prop_map(|excluded| json!({"excludeConstraints": excluded})),
        1 => Just(json!({"rollbackTo": {"revision": 0}})),
    ]
}

fn happenings(edits: impl Strategy<Value = Value> + 'static) -> impl Strategy<Value = Vec<Happening>> {
    let one = prop_oneof![
        1 => (0..12_u32).prop_map(Happening::Scale),
        2 => prop::sample::select(vec!["game:1", "game:2", "game:3", "broken"]).prop_map(Happening::Ship),
        2 => edits.prop_map(Happening::Edit),
        4 => any::<prop::sample::Index>().prop_map(Happening::Allocate),
        2 => any::<prop::sample::Index>().prop_map(Happening::EndMatch),
        1 => any::<prop::sample::Index>().prop_map(Happening::Crash),
        10 => any::<prop::sample::Index>().prop_map(Happening::Advance),
        3 => (1..20_i64).prop_map(Happening::Wait),
        1 => Just(Happening::LoseMemory),
    ];
    prop::collection::vec(one, 0..60)
}

impl World {
    fn pick(&mut self, index: prop::sample::Index, test: fn(&GameServer) -> bool) -> Option<&mut GameServer> {
        let count = self.count(test);
        self.servers.iter_mut().filter(|server| test(server)).nth(index.index(count.max(1)))
    }

    fn undergo(&mut self, happening: Happening) {
        let now = at(self.now);
        match happening {
            Happening::Scale(replicas) => _ = self.edit(json!({"replicas": replicas})),
            Happening::Ship(image) => _ = self.ship(image),
            Happening::Edit(edit) => _ = self.edit(edit),
            Happening::Allocate(index) => {
                self.pick(index, GameServer::is_available).into_iter().for_each(fixtures::allocate);
            }
            Happening::EndMatch(index) => self.pick(index, GameServer::is_live).into_iter().for_each(release),
            Happening::Crash(index) => {
                self.pick(index, |server| !server.is_stopped()).into_iter().for_each(|it| crash(it, now));
            }
            Happening::Advance(index) if !self.servers.is_empty() => self.advance(index.index(self.servers.len())),
            Happening::Advance(_) => {}
            Happening::Wait(seconds) => self.now += seconds,
            Happening::LoseMemory => self.memory = super::Memory::default(),
        }
    }
}

fn release(server: &mut GameServer) {
    server.spec.session = None;
    fixtures::report(server, "empty", true);
}

fn start(replicas: u32, is_gated: bool) -> World {
    World::new(
        json!({"replicas": replicas, "template": {"spec": {"deletableGates": if is_gated { json!(["empty"]) } else { json!([]) }}}}),
    )
}

proptest! {
    #![proptest_config(fixtures::seeded(300))]

    #[test]
    fn no_live_server_is_removed_and_the_fleet_converges(replicas in 0..12_u32, is_gated: bool, happenings in happenings(any_edit())) {
        let mut world = start(replicas, is_gated);
        for happening in happenings {
            world.undergo(happening);
            world.pass();
        }
        let open = json!({"threshold": "100%"});
        world.edit(json!({"paused": false, "rollbackTo": null, "strategy": {"canaryUpdate": open, "inplaceUpdate": open}})).ship("game:4");
        for _ in 0..40 {
            let finishing = world.step().servers.iter_mut().filter(|it| it.is_out_of_service() || it.spec.session.is_some());
            finishing.for_each(release);
        }
        let serving = world.run().count(|server| server.is_available() && image_of(server) == "game:4");
        prop_assert_eq!(serving, world.squad.spec.replicas as usize, "{}", world.summary());
        prop_assert_eq!(world.count(|server| !server.is_stopped()), serving);
        prop_assert!(world.holds("RolledOut") && world.holds("Drained") && world.holds("Available"));
    }

    #[test]
    fn a_rolling_update_keeps_within_its_surge_and_its_unavailability(
        replicas in 0..12_u32,
        is_gated: bool,
        happenings in happenings(pace().prop_map(|pace| json!({"strategy": {"rollingUpdate": pace}}))),
    ) {
        let mut world = start(replicas, is_gated);
        let size = |world: &World| world.count(|it| !it.is_stopped() && !it.is_retired() && (it.spec.session.is_some() || !it.is_out_of_service()));
        for happening in happenings {
            world.undergo(happening);
            let (replicas, sessions) = (world.squad.spec.replicas, world.count(|it| it.spec.session.is_some() && !it.is_stopped()));
            let most = (replicas + world.squad.spec.strategy.surge(replicas)) as usize;
            let least = least_available(&world.squad, replicas, sessions.try_into().unwrap()) as usize;
            let (size_before, available_before, before) = (size(&world), world.count(GameServer::is_available), world.summary());
            world.pass();
            prop_assert!(size(&world) <= most.max(size_before), "{before} became {}", world.summary());
            prop_assert!(world.count(GameServer::is_available) >= least.min(available_before), "{before} became {}", world.summary());
        }
    }
}
