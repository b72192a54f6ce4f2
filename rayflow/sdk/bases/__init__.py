"""The classes that authors and providers subclass: operators, sensors, links and retry policies."""
