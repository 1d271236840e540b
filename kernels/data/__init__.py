"""Observed entries: conversion, validation, labels, CSR views and connected components."""
