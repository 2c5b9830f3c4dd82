"""Teach an agent as a hierarchy of learned and programmed parts. Only training imports torch."""

# ruff: noqa: E402

from burnish.extras import require

require("gymnasium", extra="skills", feature="`burnish.skills`")

from burnish.skills.agent import Agent
from burnish.skills.blame import SkillError
from burnish.skills.exported import load
from burnish.skills.goals import Goal, approach, avoid, maintain, maximise, minimise
from burnish.skills.parts import Controller, CoordinatedSet, Group, Population, Selector, Skill
from burnish.skills.player import Player
from burnish.skills.report import Report
from burnish.skills.scenarios import Curriculum, Scenario
from burnish.skills.sensors import Perceptor, Readings, Sensor
from burnish.skills.simulators.manager import Simulator
from burnish.skills.simulators.sessions import SimulatorError
from burnish.skills.teachers import Coach, Teacher

__all__ = [
    "Agent",
    "Coach",
    "Controller",
    "CoordinatedSet",
    "Curriculum",
    "Goal",
    "Group",
    "Perceptor",
    "Player",
    "Population",
    "Readings",
    "Report",
    "Scenario",
    "Selector",
    "Sensor",
    "Simulator",
    "SimulatorError",
    "Skill",
    "SkillError",
    "Teacher",
    "approach",
    "avoid",
    "load",
    "maintain",
    "maximise",
    "minimise",
]
