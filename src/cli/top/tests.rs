use ratatui::{
    Terminal,
    backend::TestBackend,
    buffer::Buffer,
    crossterm::event::{KeyCode, KeyEvent, KeyModifiers},
    style::Color,
};
use serde_json::json;

use super::{board::Board, view::View};
use crate::{
    api::{GameServer, Object, session::SessionState},
    cli::style::Palette,
    cluster::watch::Event,
    controller::{set::member, squad::revision::new_set},
    fixtures::{self, at, start},
};

fn server(name: &str, version: u32, allocated_at: &[i64]) -> GameServer {
    let set = new_set(&fixtures::squad(json!({})), &[]).edited(|set| set.metadata.uid = Some("uid-set".into()));
    member::build(&set).edited(|server| {
        (server.metadata.name, server.metadata.resource_version) = (Some(name.into()), Some(version.to_string()));
        start(server, "node-0", at(0));
        for time in allocated_at {
            server.claim(SessionState::Allocated, &time.to_string(), None, at(*time));
        }
    })
}

fn board(nodes: usize) -> Board {
    let mut board = Board::default();
    let failure =
        json!({"type": "ReplicaFailure", "status": "True", "reason": "PodRefused", "message": "no\u{1b}[2J quota"});
    let status = json!({"observedGeneration": 1, "desiredReplicas": 4, "conditions": [failure]});
    let squad = fixtures::squad(json!({})).edited(|squad| squad.status = serde_json::from_value(status).unwrap());
    board.squads.apply("", Event::Listed(squad));
    for index in 0..nodes {
        let node = json!({"metadata": {"name": format!("node-{index}")}, "spec": {"unschedulable": index == 1}});
        board.nodes.apply("", Event::Listed(fixtures::node(node)));
    }
    for server in [server("old", 1, &[0]), server("recent", 1, &[70]), server("idle", 1, &[]), server("next", 1, &[])] {
        board.apply(Event::Listed(server), at(100));
    }
    board.apply(Event::Changed(server("next", 2, &[99, 100])), at(100));
    board
}

fn draw(view: &mut View, board: &Board, (width, height): (u16, u16), warning: Option<&str>) -> Buffer {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view.draw(frame, &board.summary(at(100)), warning)).unwrap();
    terminal.backend().buffer().clone()
}

fn text(buffer: &Buffer) -> String {
    let line = |cells: &[ratatui::buffer::Cell]| cells.iter().map(ratatui::buffer::Cell::symbol).collect::<String>();
    let lines = buffer.content.chunks(buffer.area.width.into()).map(line);
    lines.map(|line| line.trim_end_matches([' ', '─']).to_owned()).collect::<Vec<_>>().join("\n")
}

fn view(has_colour: bool) -> View {
    View::new(Palette { has_colour }, "games", None)
}

#[test]
fn the_rate_counts_the_last_minute_and_a_relist_adds_nothing() {
    let mut board = board(0);
    board.apply(Event::Listed(server("next", 2, &[99, 100])), at(101));
    board.apply(Event::Deleted(server("recent", 3, &[70])), at(101));
    let rates = [101, 129, 130, 160].map(|time| board.summary(at(time)).squads[0].allocations_last_minute);
    assert_eq!(rates, [3, 3, 2, 0]);
}

#[test]
fn the_screen_has_squads_allocations_and_nodes() {
    let expected = "\
flattop top: games   1 Available   3 Allocated
Allocations: 3 in the last minute, at most 2 a second
                                                                                                  ██
                                                ▄▄                                                ██
                                                ██                                                ██
Squads: 1
SQUAD  DESIRED  AVAILABLE  ALLOCATED  RESERVED  OTHER  ALLOC/MIN  ROLLOUT     PROBLEM
arena  4        1          3          0         0      3          RollingOut  PodRefused: no\u{fffd}[2J quo

Nodes: 2
NODE    VERDICT  SERVERS  LIVE  READY  EVICTABLE  CAUSE
node-1  drain    0        0     0      0          the node is cordoned
node-0  fine     4        3     1      0

q quit   tab other table   up/down scroll";
    let [plain, coloured] = [false, true].map(|has_colour| draw(&mut view(has_colour), &board(2), (100, 15), None));
    assert_eq!(text(&plain), expected, "\n{}", text(&plain));
    assert_eq!([plain, coloured].map(|it| it.content.iter().any(|cell| cell.fg != Color::Reset)), [false, true]);
}

#[test]
fn every_row_can_be_reached_at_any_size() {
    let (mut view, board) = (view(false), board(9));
    assert!(text(&draw(&mut view, &board, (80, 15), None)).contains("Nodes: 1-3 of 9"));
    assert!([KeyCode::Tab, KeyCode::End].into_iter().all(|key| view.press(key.into())));
    let end = text(&draw(&mut view, &board, (80, 15), Some("cannot watch")));
    assert!(end.contains("Nodes: 7-9 of 9") && end.contains("node-8") && end.ends_with("cannot watch"), "{end}");
    view.press(KeyCode::Up.into());
    assert!(text(&draw(&mut view, &board, (80, 15), None)).contains("Nodes: 6-8 of 9"));
    for size in [(0, 0), (1, 1), (3, 9), (400, 2)] {
        assert_eq!(draw(&mut view, &board, size, None).area.as_size(), size.into());
    }
    assert!(
        !view.press(KeyCode::Char('q').into()) && !view.press(KeyEvent::new(KeyCode::Char('c'), KeyModifiers::CONTROL))
    );
}
